# @package _global_
# The amortized scrub and its baselines, on scikit-learn's digits.
defaults:
  - override /network: structured
  - override /family: gaussian
recipe:
  name: scrubbing
  module: null # file.py:Class, for your own NNX module
  hidden: [64] # for the built-in MLP
  channels: [] # of the convolutions before it, for images
  dropout: 0.1 # after the convolutions
  sgd: {epochs: 60, batch: 32, learning_rate: 0.1, decay: 0.001}
  statistic: kronecker # or diagonal
  kinds: [uniform, mislabelled, class]
  descent:
    steps: 64
    scrub_cost: 0.2 # as a share of a retrain's
    repair_cost: 0.1
    caution: 2 # more hides the erased rows better, and matches retraining's predictions worse
  members: 12 # of each ensemble
  pool_fraction: 0.54 # of the rows, to train and tune the scrubs on
  batch: 1 # tasks a step, for each of training.threads
  sweep: [1e-10, 1e-9, 1e-8, 1e-7, 1e-6, 1e-5, 1e-4] # lambda
  tuning: # each method gets the same number of settings; null leaves a baseline out
    gradient_ascent: {rate: [0.003, 0.01, 0.03, 0.1], steps: [3, 10, 30]}
    fine_tuning: {rate: [0.01, 0.03, 0.1, 0.3], epochs: [1, 3, 10]}
    fisher_scrub: {lambda: [1e-16, 1e-14, 1e-12, 1e-10, 1e-8, 1e-6], exponent: [0.5, 1], damping: 1e-8, spread: 0.05}
    newton_scrub: {lambda: [1e-10, 1e-7, 1e-5], damping: [1e-4, 1e-3, 1e-2, 1e-1], spread: 0.05, exponent: 0.5}
    ssd: {selection: [1.5, 3, 5, 10], dampening: [1, 3, 10]}
    neggrad_plus: {rate: [0.03, 0.1, 0.2], ascent: [0.0001, 0.003, 0.01, 0.05]}
    scrub_kd: {rate: [0.01, 0.03, 0.1], distillation: [0.001, 0.1], ascents: [1, 3]}
    amortized_scrub:
      lambda: [1e-10, 1e-9, 3e-9, 1e-8, 3e-8, 1e-7, 3e-7, 1e-6, 3e-6, 1e-5, 3e-5, 1e-4]
data: {name: digits}
network: {width: 32, depth: 3}
training: {steps: 600, learning_rate: 0.01, steps_per_round: 100, requests_per_table: 5, validation_batches: 3}
requests: {count: 2}
evaluation: {audit_trials: 48, shadow_fits: 16}
