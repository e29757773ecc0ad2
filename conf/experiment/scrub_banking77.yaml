# @package _global_
# The same on Banking77's 77 intents. Give an .npz of sentence embeddings of length 1 as data.path.
defaults: [scrub_digits, _self_]
recipe:
  hidden: [128]
  sgd: {epochs: 30, batch: 64, learning_rate: 0.5, decay: 0.0001}
  pool_fraction: 0.54
  sweep: [1e-10, 1e-8, 1e-6, 1e-4]
  tuning:
    gradient_ascent: {rate: [0.01, 0.05, 0.25, 1], steps: [1, 4, 30]}
    newton_scrub: {damping: [1e-6, 1e-4, 1e-3, 1e-2]}
    fine_tuning: {rate: [0.05, 0.15, 0.3, 0.5, 1, 2]}
    neggrad_plus: {rate: [0.3, 0.8, 2]}
    scrub_kd: {rate: [0.1, 0.4, 1.5]}
    scrub_rewind: {rate: [0.1, 0.4, 1.5]}
    short_retrain: {rate: [0.5, 1, 2, 4]}
data: {path: '???'}
training: {steps: 300, steps_per_round: 150, requests_per_table: 20, validation_batches: 4}
evaluation: {audit_trials: 0, certificates: false}
