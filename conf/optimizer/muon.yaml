# Muon on the weight matrices, and Adam on the biases.
_target_: optax.contrib.muon
weight_decay: 0.02
