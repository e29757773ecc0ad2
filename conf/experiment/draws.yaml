# @package _global_
# W_l is the only clue to the location, and the network moves it.
defaults:
  - override /network: structured
  - override /family: gaussian
  - override /statistic: curvature
  - override /objective: marginal
  - override /tasks: small
  - override /evaluation: table_only
  - override /method: [none, newton]
network: {width: 48, depth: 2}
training: {steps: 1000, learning_rate: 0.004}
requests: {count: 12}
