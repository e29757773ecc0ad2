_target_: avu.models.glm.Poisson
