# @package _global_
# The same with a convolutional network, which has layer norm and dropout.
defaults: [scrub_digits, _self_]
recipe:
  channels: [8, 16]
  hidden: []
