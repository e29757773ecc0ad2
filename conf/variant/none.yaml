# @package _global_
# T(D) also loses the precision.
defaults:
  - override /statistic: none
