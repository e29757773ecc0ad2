# @package _global_
# A Bayesian softmax head on frozen features. Give an .npz of x and y as data.path.
defaults:
  - override /statistic: gaussian
  - override /method: [none, influence, newton]
recipe:
  name: head
  extractor: null # null if x holds features already; else the width of an MLP to train and freeze
data: {name: digits, prior_scale: 0.3}
learner: {tolerance: 1e-3, max_passes: 300}
requests: {fraction: 0.1666667}
