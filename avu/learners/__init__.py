"""Learners: rows -> a Gaussian posterior and a status."""
