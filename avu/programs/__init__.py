"""Users' NumPyro functions as models."""
