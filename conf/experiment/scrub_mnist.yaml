# @package _global_
# The same on MNIST or Fashion-MNIST. Give the folder of idx files, or an .npz, as data.path.
defaults: [scrub_digits, _self_]
recipe:
  sgd: {epochs: 4, batch: 128, learning_rate: 0.05, decay: 0.004}
  kinds: [uniform, mislabelled, class]
  descent: {steps: 20, scrub_cost: 0.05, caution: 1} # four epochs memorise little
  sweep: [1e-10, 1e-8, 1e-6, 1e-4]
  members: 3
  pool_fraction: 0.2
  batch: 1
  tuning:
    fine_tuning: {rate: [0.001, 0.003, 0.01, 0.03, 0.1, 0.3], epochs: [1, 2]}
    gradient_ascent: {rate: [0.001, 0.003, 0.01, 0.1], steps: [1, 3, 10]}
data: {path: '???'}
training: {steps: 300, steps_per_round: 150, requests_per_table: 20, validation_batches: 4}
requests: {count: 1}
evaluation: {audit_trials: 0}
