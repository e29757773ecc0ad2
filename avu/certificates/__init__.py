"""Certificates: figures for how far a result is from retraining, each with how sure it is."""
