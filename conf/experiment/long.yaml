# @package _global_
# A long run from nothing, for the logistic model alone.
defaults:
  - override /network: structured
  - override /tasks: broad
tasks: {restandardized_share: 0.8}
network: {width: 160}
training: {steps: 5000, steps_per_round: 200, requests_per_table: 16}
