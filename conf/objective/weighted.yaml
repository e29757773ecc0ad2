# Each task's EUBO over its estimated KL.
name: weighted
draws: 2 # of W_l for each task, where T(D) has no mean
