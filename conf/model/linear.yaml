_target_: avu.models.linear.Linear
