defaults:
  - shared
  - _self_
  - model: logistic
  - learner: variational
  - statistic: cubic
  - objective: weighted
  - tasks: for_${statistic}
  - data: breast_cancer
  - requests: standard
  - evaluation: standard
  - method: [none, influence, eubo, newton, cubic]
  - tracking: wandb
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0
# Running again with the same folder and settings resumes from its checkpoint.
run_dir: outputs/${now:%Y-%m-%d_%H-%M-%S}

network:
  width: 128
  depth: 3

training:
  steps: 800
  learning_rate: 0.01
  steps_per_round: 100 # each round ends with validation and a checkpoint
  requests_per_table: 12
  validation_batches: 8
  threads: 2
