# @package _global_
# The recipe of the shipped flow: experiment=exact_draws, for longer and on every kind of likelihood.
defaults:
  - override /network: structured
  - override /tasks: mixed
  - override /evaluation: table_only
  - override /method: [none, newton, cubic]
recipe: {name: exact_draws}
learner: {max_passes: 300, acceptable: 1e-9}
family: {width: 96, draws: 64}
training: {steps: 2500, learning_rate: 0.004, steps_per_round: 250, requests_per_table: 12, validation_batches: 2}
tasks:
  default_prior_share: 0.5
  shapes:
    wide: {rows: 1024, erased: 96, every: 10}
    medium: {rows: 1024, erased: 96, batch: 1, every: 2}
    chain: {batch: 3, every: 2}
    long: {rows: 1024, erased: 128, batch: 2}
    random: {batch: 2}
    logistic: {batch: 6}
    softmax: {batch: 2, every: 2}
    linear: {batch: 2, every: 2}
    student_t: {every: 4}
    negative_binomial: {every: 3}
    centred: {every: 4}
    noncentred: {every: 4}
    centred_normal: {every: 4}
    noncentred_normal: {every: 6}
    narrow: {model: logistic, parameters: 8, rows: 512, erased: 64, batch: 4}
    poisson: {model: poisson, parameters: 12, rows: 384, erased: 48, batch: 3}
data: {test_fraction: 0}
requests: {kinds: [uniform], count: 5}
evaluation:
  exact_requests: ${requests.count}
  nuts_requests: ${requests.count}
  exact_draws: 20000
  nuts_draws: 2000
