# @package _global_
# A wide head at its mode. Nothing is trained: each method is compared with the refit.
defaults:
  - override /network: structured
  - override /family: gaussian
recipe:
  name: wide
  head: logistic # odd classes against even ones; or softmax
  extractor: null # or the width of a hidden layer to train and freeze, which gives the inputs
  features: null # the inputs as they are, or this many random ReLU features of them
  sizes: [32, 600, 3000] # rows in a request; null takes requests.fraction of them
  # For a logistic head, the removals that fit. sigma and the prior are those of the baseline's paper.
  budget: {epsilon: 1.0, delta: 1e-4, sigma: 10.0, prior_scale: 0.41}
# Where Debian's dataset-fashion-mnist puts it. Any folder of idx files, or an .npz, will do.
data: {path: /usr/share/datasets/fashion-mnist}
requests: {count: 5}
training: {steps: 0}
evaluation: {certificates: true}
