# For the rungs without a mean, where each task costs a Jacobian for each draw of W_l.
defaults: [simulated, _self_]
shapes:
  wide: null
  medium: null
  chain: null
  long: null
  narrow: {parameters: 10, rows: 384, erased: 48, batch: 12, classes: 3}
