"""Measuring methods against retraining."""
