# @package _global_
# The same on MNIST or Fashion-MNIST. Give the folder of idx files, or an .npz, as data.path.
defaults: [scrub_digits, _self_]
recipe:
  sgd: {epochs: 20, batch: 128, learning_rate: 0.05, decay: 0.004}
  rows: 10000
  pool_fraction: 0.2
  sweep: [1e-10, 1e-8, 1e-6, 1e-4]
  tuning:
    gradient_ascent: {rate: [0.001, 0.003, 0.01, 0.1], steps: [1, 4, 30]}
    fine_tuning: {rate: [0.003, 0.01, 0.02, 0.05, 0.1, 0.2]}
    neggrad_plus: {rate: [0.015, 0.05, 0.12]}
    scrub_kd: {rate: [0.005, 0.02, 0.08]}
    scrub_rewind: {rate: [0.005, 0.02, 0.08]}
    short_retrain: {rate: [0.025, 0.05, 0.1, 0.2]}
data: {path: '???'}
training: {steps: 300, steps_per_round: 150, requests_per_table: 20, validation_batches: 4}
evaluation: {audit_trials: 0}
