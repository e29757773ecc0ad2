# The plain network: a set encoder over the erased rows, and an MLP on W_l and T(D).
_target_: avu.unlearners.networks.DeepSets
width: 128
depth: 3
