# More of the tables that the other recipes see least: those with very few columns, or few rows.
defaults: [default_prior, _self_]
default_prior_share: 0.95
raw_share: 0.08
shapes:
  wide: {every: 12}
  medium: {batch: 1}
  chain: {batch: 4}
  long: {parameters: 8, batch: 8}
  short: {batch: 10}
  small: {batch: 12}
  tiny: {parameters: 8, rows: 512, erased: 64, batch: 24, classes: 2}
