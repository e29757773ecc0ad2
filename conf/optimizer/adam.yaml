_target_: optax.adamw
weight_decay: 0.02
