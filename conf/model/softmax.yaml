_target_: softmax
