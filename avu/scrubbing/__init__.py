"""Unlearning in neural networks, by the forgetting Lagrangian."""
