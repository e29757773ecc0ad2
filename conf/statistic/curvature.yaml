# @package _global_
# Also the posterior precision, but no mean.
defaults:
  - override /network: structured
  - override /tasks: small
statistic:
  rung: curvature
  requests: 10 # of each kind, since each is evaluated at many draws of W_l
