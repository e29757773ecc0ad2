# @package _global_
# The recipe of the shipped logistic weights.
defaults:
  - override /tasks: broad
tasks: {restandardized_share: 0.8}
network: {width: 160}
training: {steps: 5000, steps_per_round: 200, requests_per_table: 16}
