# @package _global_
# A wide head at its mode. With training.steps it first trains its own network, on simulated tables.
defaults:
  - override /tasks: heads
recipe:
  name: wide
  head: logistic # odd classes against even ones; or softmax
  features: null # the inputs as they are, or this many random ReLU features of them
  sizes: [32, 600, 3000] # rows in a request
  # For a logistic head, the removals that fit. sigma and the prior are those of the baseline's paper.
  budget: {epsilon: 1.0, delta: 1e-4, sigma: 10.0, prior_scale: 0.41}
# Where Debian's dataset-fashion-mnist puts it. Any folder of idx files, or an .npz, will do.
data: {path: /usr/share/datasets/fashion-mnist}
requests: {count: 5}
network: {width: 64, depth: 3}
training: {steps: 0, steps_per_round: 1500, requests_per_table: 400, validation_batches: 20}
evaluation: {certificates: true}
