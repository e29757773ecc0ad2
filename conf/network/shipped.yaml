# Start from trained weights: those that `forget` would use for this model, or those at `path`.
_target_: pretrained
path: null # a run folder or a weights file
