_target_: avu.models.glm.Logistic
