# @package _global_
# The number of rows and the prior.
defaults:
  - override /network: structured
  - override /tasks: small
statistic:
  rung: none
  requests: 10 # of each kind, since each is evaluated at many draws of W_l
