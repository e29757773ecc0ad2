# @package _global_
# The recipe of the shipped Poisson weights. Its table needs the `datasets` extra.
defaults:
  - override /model: poisson
  - override /tasks: broad
  - override /data: doctor_visits
training: {steps: 1400, requests_per_table: 16}
