_target_: avu.models.linear.KnownNoiseLinear
noise: 1.0
