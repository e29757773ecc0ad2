_target_: avu.models.linear.GaussianMean
noise: 1.0
