"""Measuring methods against retraining, and showing the result."""
