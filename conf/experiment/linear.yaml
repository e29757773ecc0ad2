# @package _global_
# A long run from nothing, for the linear-regression model alone.
defaults:
  - override /network: structured
  - override /model: linear
  - override /tasks: broad
  - override /data: diabetes
training: {steps: 1000, requests_per_table: 16}
