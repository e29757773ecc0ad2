_target_: conjugate
