"""Attacks that try to tell unlearning from retraining. They can refute a claim, never certify one."""
