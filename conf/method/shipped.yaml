# What `forget` does by default: the shipped network, or a closed form outside its range.
shipped:
  _target_: policy
