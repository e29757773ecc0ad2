_target_: avu.models.softmax.Softmax
