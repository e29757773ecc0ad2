# @package _global_
# T(D) also loses the mean, so W_l is the only clue to the location.
defaults:
  - override /statistic: curvature
