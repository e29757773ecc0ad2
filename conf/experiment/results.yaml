# @package _global_
# What `avu results` runs for each seed and table. Requests are served as `forget` serves them.
defaults:
  - override /network: structured
  - override /family: gaussian
  - override /evaluation: table_only
  - override /method: [none, influence, eubo, reverse_kl, importance, newton, cubic, shipped]
data: {test_fraction: 0, missing: drop}
requests:
  kinds: [uniform, class, region, group, influential]
  count: 9
  restandardize: true
evaluation: {policy: true}
tracking: {mode: disabled}
