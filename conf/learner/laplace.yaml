_target_: laplace
tolerance: 1e-12 # on the squared natural-gradient norm
max_passes: 2000
