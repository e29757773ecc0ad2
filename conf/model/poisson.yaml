_target_: avu.models.poisson.Poisson
