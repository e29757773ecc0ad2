_target_: gaussian_mean
noise: 1.0
