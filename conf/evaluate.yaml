# The saved run's settings apply, apart from what the command line overrides.
defaults:
  - shared
  - _self_
  - data: breast_cancer
  - requests: standard
  - evaluation: standard
  - method: [none, influence, eubo, newton, cubic]
  - tracking: wandb
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

run: ???
run_dir: ${run}/evaluations/${now:%Y-%m-%d_%H-%M-%S}
