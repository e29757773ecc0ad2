# @package _global_
# The plain network, without W_l.
defaults:
  - override /network: deep_sets
  - override /statistic: cubic
network: {with_draw: false}
