# @package _global_
# The same with a convolutional network, which has layer norm and dropout.
defaults: [scrub_digits, _self_]
recipe:
  channels: [8, 16]
  hidden: []
training: {steps: 400, learning_rate: 0.005}
evaluation: {audit_trials: 24}
