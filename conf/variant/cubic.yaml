# @package _global_
# The structured network on the cubic statistic, with the weighted objective.
defaults:
  - override /statistic: cubic
