_target_: simulator
reference: null # a table to sample from instead; see reference.yaml
min_rows: 50
max_rows: 100000
raw_share: 0.25 # of tables that are left unstandardised
default_prior_share: 0.0 # of tables with the prior of avu.fit: unscaled indicators, a wide intercept
restandardized_share: 0.5 # of the other tables' requests, after which the prior changes
added_share: 0.0 # of tables whose requests add rows
drained_share: 0.0 # of chains that are one request in parts
kinds: [uniform, class, region, group, influential]
max_fraction: 0.3
# Each shape is compiled once. `links` is the length of a chain of requests. A shape with
# `every: 3` joins every third step, and one with a `model` has that in place of the run's.
shapes:
  wide: {parameters: 64, rows: 1536, erased: 160, batch: 1, classes: 6}
  medium: {parameters: 32, rows: 640, erased: 96, batch: 6, classes: 3}
  chain: {parameters: 12, rows: 256, erased: 32, batch: 4, links: 3, classes: 3}
  long: {parameters: 12, rows: 2048, erased: 256, batch: 4, classes: 2}
