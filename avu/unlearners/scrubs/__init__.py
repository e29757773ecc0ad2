"""Unlearning in whole neural networks. Such a method is called a scrub."""
