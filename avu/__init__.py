"""Amortized variational unlearning."""
