# The plain network: a set encoder over the erased rows, and an MLP on W_l and T(D).
_target_: deep_sets
width: 128
depth: 3
