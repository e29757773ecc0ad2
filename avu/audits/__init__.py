"""Attacks that try to tell unlearning from retraining. They can refute, but never certify."""
