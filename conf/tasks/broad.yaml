defaults: [simulated, _self_]
shapes:
  wide: {parameters: 64, rows: 2048, erased: 256, batch: 2, classes: 6}
  medium: {parameters: 40, rows: 512, erased: 64, batch: 5, classes: 3}
  chain: {parameters: 16, rows: 384, erased: 32, batch: 5, links: 3, classes: 3}
  long: {parameters: 12, rows: 4096, erased: 512, batch: 3, classes: 2}
  small: {parameters: 20, rows: 512, erased: 96, batch: 8, classes: 4}
  narrow: {parameters: 8, rows: 256, erased: 64, batch: 6, classes: 2}
