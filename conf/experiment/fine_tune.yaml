# @package _global_
# Adapt the shipped weights to one model in a minute or two. Choose it with model=.
defaults:
  - override /family: gaussian
  - override /network: shipped
  - override /tasks: brief
  - override /data: simulated
  - override /evaluation: table_only
  - override /method: [none, newton, cubic, shipped]
learner: {max_passes: 300, acceptable: 1e-9}
training: {steps: 400, learning_rate: 0.002, steps_per_round: 200, requests_per_table: 16, keep_better: true}
requests: {count: 12}
