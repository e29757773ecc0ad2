"""Research runs: Hydra, wandb and run folders."""
