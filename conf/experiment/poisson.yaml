# @package _global_
# A long run from nothing, for the Poisson model alone. Its table needs the `datasets` extra.
defaults:
  - override /network: structured
  - override /model: poisson
  - override /tasks: broad
  - override /data: doctor_visits
training: {steps: 1400, requests_per_table: 16}
