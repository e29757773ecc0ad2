# Equation (9): the average EUBO.
name: plain
draws: 2 # of W_l for each task, where T(D) has no mean
