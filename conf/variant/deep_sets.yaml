# @package _global_
# The plain network in place of the structured one.
defaults:
  - override /network: deep_sets
  - override /statistic: cubic
