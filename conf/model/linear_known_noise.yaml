_target_: linear_known_noise
noise: 1.0
