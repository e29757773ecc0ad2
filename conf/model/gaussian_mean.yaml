_target_: avu.models.gaussian_mean.GaussianMean
noise: 1.0
