# @package _global_
# The recipe of the shipped linear-regression weights.
defaults:
  - override /model: linear
  - override /tasks: broad
  - override /data: diabetes
training: {steps: 1000, requests_per_table: 16}
