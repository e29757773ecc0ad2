_target_: poisson
