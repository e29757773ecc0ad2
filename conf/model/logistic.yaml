_target_: avu.models.logistic.Logistic
