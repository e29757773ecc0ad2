_target_: avu.models.glm.Probit
