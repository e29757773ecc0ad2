# For the rungs without a mean, where each task costs a Jacobian for each draw of W_l.
defaults: [simulated, _self_]
shapes:
  wide: null
  medium: {parameters: 24, rows: 512, erased: 64, batch: 2, classes: 3}
  chain: null
  long: null
  narrow: {parameters: 10, rows: 384, erased: 48, batch: 12, classes: 3}
