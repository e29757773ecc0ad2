_target_: clipped_sgd
momentum: 0.9
max_norm: 1.0 # of a step's gradient
