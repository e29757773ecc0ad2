# @package _global_
# Whether the optimal deletion rule survives a Renyi divergence. Nothing is trained.
defaults:
  - override /network: structured
  - override /family: gaussian
recipe:
  name: renyi
  alphas: [0.5, 0.8, 0.95, 0.99, 1, 1.01, 1.05, 1.25, 2]
  rows: 40
  tables: 10
requests: {fraction: 0.25}
