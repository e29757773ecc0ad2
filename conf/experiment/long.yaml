# @package _global_
# The recipe of the shipped logistic weights.
defaults:
  - override /tasks: broad
network: {width: 160}
training: {steps: 6000, steps_per_round: 200, requests_per_table: 16}
