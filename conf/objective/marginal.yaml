# Equation (4): the EUBO of W_l moved by a deterministic map.
name: marginal
draws: 4 # of W_l for each task, where T(D) has no mean
