# @package _global_
# The marginal objective, which differs from the weighted one only where T(D) has no mean.
defaults:
  - override /statistic: curvature
  - override /objective: marginal
