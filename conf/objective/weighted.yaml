# Each task's EUBO over its estimated KL.
name: weighted
