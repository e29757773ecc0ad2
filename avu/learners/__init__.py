"""Learners, which fit a model to rows and compute the statistic T(D) that unlearning needs."""
