# @package _global_
# T(D) loses the third derivatives.
defaults:
  - override /statistic: gaussian
