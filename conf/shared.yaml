# What train.yaml and evaluate.yaml have in common.
hydra:
  run:
    dir: ${run_dir}
  sweep:
    dir: ${run_dir}
  output_subdir: null
  job:
    chdir: false
