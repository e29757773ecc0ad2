# @package _global_
# The average EUBO of equation (9), in place of the weighted one.
defaults:
  - override /statistic: cubic
  - override /objective: plain
