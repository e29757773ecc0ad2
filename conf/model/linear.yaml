_target_: linear
