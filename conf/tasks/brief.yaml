# Few shapes, since each must be compiled, over the whole range of the universal weights.
defaults: [simulated, _self_]
added_share: 0.15
drained_share: 0.6
shapes:
  wide: {parameters: 128, rows: 512, erased: 64, batch: 1, classes: 8, every: 8}
  medium: {parameters: 24, rows: 512, erased: 64, batch: 12, classes: 3}
  chain: {parameters: 12, rows: 256, erased: 16, batch: 3, links: 4, classes: 3}
  long: null
