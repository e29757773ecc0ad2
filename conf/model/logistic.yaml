_target_: logistic
