# For the shipped weights that are fine-tuned to one model.
defaults: [brief, _self_]
restandardized_share: 0.8
added_share: 0.1
shapes:
  wide: {rows: 1536, erased: 160, every: 6}
  medium: {parameters: 64, rows: 2048, erased: 224, batch: 2}
  chain: {parameters: 16, rows: 384, erased: 24, batch: 6}
  long: {parameters: 12, rows: 3072, erased: 384, batch: 4, classes: 2}
  short: {parameters: 48, rows: 384, erased: 48, batch: 6, classes: 3}
  small: {parameters: 18, rows: 512, erased: 80, batch: 20, classes: 3}
