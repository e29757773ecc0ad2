# @package _global_
# The recipe of the shipped map of draws, evaluated against the exact posterior.
defaults:
  - override /objective: marginal
  - override /method: [none, newton, cubic]
recipe: {name: exact_draws}
objective: {draws: 32}
network: {width: 48, depth: 2}
training: {steps: 500, learning_rate: 0.004, validation_batches: 4}
tasks:
  max_rows: 5000
  shapes:
    wide: {parameters: 40, rows: 512, erased: 64, batch: 2}
    medium: {parameters: 16, rows: 384, erased: 64, batch: 6}
    chain: null
    long: null
data: {test_fraction: 0}
requests: {kinds: [uniform], count: 5}
evaluation: {nuts_draws: 2000}
