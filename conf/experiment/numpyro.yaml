# @package _global_
# An unlearner for your own model. Give model.fn=file.py:function, data.path and data.target.
defaults:
  - override /network: structured
  - override /family: gaussian
  - override /model: numpyro
  - override /tasks: prior_predictive
  - override /evaluation: table_only
  - override /method: [none, newton, cubic]
learner: {tolerance: 1e-10}
network: {width: 64, depth: 2}
training: {steps: 400, steps_per_round: 50, requests_per_table: 30, validation_batches: 2}
requests: {count: 8}
