# @package _global_
# The amortized scrub and its baselines, on scikit-learn's digits.
defaults:
  - override /network: structured
  - override /family: gaussian
  - override /method: [] # add your own avu.Scrub with +method.NAME._target_=file.py:Class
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
    steps: 128 # at most
    scrub_cost: 0.2 # the share of a retrain's time for every method that reads no retained rows
    repair_cost: 0.1 # and for every one that does
    caution: 1 # more hides the erased rows better, and matches retraining's margins worse
  steps: {} # of each method; those that are not here are set by the clock, and saved with the run
  members: 50 # of each ensemble
  rows: null # the most that an evaluated network is trained on
  pool_fraction: 0.54 # of the rows, to train and tune the scrubs on
  split_seed: ${seed} # chooses that pool and the test rows, for good
  batch: 1 # tasks a step, for each of training.threads
  sweep: [1e-10, 1e-9, 1e-8, 1e-7, 1e-6, 1e-5, 1e-4] # lambda
  tuning: # each method gets the same number of settings; null leaves a baseline out
    gradient_ascent: {rate: [0.003, 0.01, 0.03, 0.1], steps: [3, 20, 150]}
    fisher_scrub: {lambda: [1e-20, 1e-17, 1e-14, 1e-12, 1e-10, 1e-8], exponent: [0.5, 1], damping: 1e-8, spread: 0.05}
    newton_scrub: {lambda: [1e-14, 1e-7, 1e-4], damping: [1e-6, 1e-3, 1e-2, 1e-1], spread: 0.05, exponent: 0.5}
    ssd: {selection: [1.5, 3, 6], dampening: [0.03, 0.3, 2, 8]}
    fine_tuning: {rate: [0.01, 0.03, 0.1, 0.2, 0.4, 0.8], epochs: [2, 100]} # or fewer, in the time
    neggrad_plus: {rate: [0.1, 0.2, 0.4], ascent: [0.001, 0.01, 0.05, 0.15]}
    scrub_kd: {rate: [0.02, 0.06, 0.15], distillation: [0.001, 1], ascents: [1, 3]}
    scrub_rewind: {rate: [0.02, 0.06, 0.15], distillation: [0.001, 1], ascents: [1, 3]}
    short_retrain: {rate: [0.05, 0.1, 0.2, 0.4], decay: [0.1, 1, 3]}
    amortized_scrub: # untrained_scrub and amortized_repair get the same
      lambda: [1e-16, 1e-12, 1e-10, 1e-9, 1e-8, 3e-8, 1e-7, 3e-7, 1e-6, 3e-6, 1e-5, 1e-4]
data: {name: digits}
network: {width: 32, depth: 3}
training: {steps: 800, learning_rate: 0.015, steps_per_round: 200, requests_per_table: 8, validation_batches: 3}
requests: {count: 1}
evaluation: {audit_trials: 48, shadow_fits: 16}
