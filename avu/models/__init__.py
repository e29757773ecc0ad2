"""Likelihoods over a flat, unconstrained parameter vector."""
