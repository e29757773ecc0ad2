# @package _global_
# What each part of the design buys: python train.py -m experiment=ablation
# Every variant in conf/variant has the same tasks, table, requests and number of steps.
defaults:
  - override /network: structured
  - override /family: gaussian
  - override /tasks: small
  - override /evaluation: table_only
  - override /method: [none, newton, cubic]
  - override /hydra/callbacks: ablation_table
data:
  features: # with the intercept, the ten parameters that tasks=small trains on
    [mean radius, mean texture, mean perimeter, mean area, mean smoothness, mean compactness,
     mean concavity, mean concave points, mean symmetry]
network: {width: 48, depth: 2}
training: {steps: 600, learning_rate: 0.004, steps_per_round: 200, validation_batches: 2}
requests: {count: 12, seed: 0} # so the intervals are over training alone
evaluation: {draws: 64}
hydra:
  sweeper:
    params:
      variant: cubic,gaussian,curvature,none,deep_sets,deep_sets_no_draw,curvature_no_draw,cubic_plain,curvature_marginal
      seed: 0,1,2
