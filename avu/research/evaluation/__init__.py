"""Measuring methods against retraining, and attacking what they leave."""
