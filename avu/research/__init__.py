"""Training networks, and evaluating methods against retraining, with Hydra and wandb."""
