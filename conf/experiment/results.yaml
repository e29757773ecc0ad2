# @package _global_
# What `avu results` runs for each seed and table.
defaults:
  - override /evaluation: table_only
  - override /method: [none, influence, eubo, reverse_kl, importance, newton, cubic]
data: {test_fraction: 0, missing: drop}
requests:
  kinds: [uniform, class, region, group, influential]
  count: 9
tracking: {mode: disabled}
