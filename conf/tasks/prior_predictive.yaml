# Tables from a NumPyro model's own prior predictive, about as long as the evaluated one.
defaults: [simulated, _self_]
shapes: {wide: null, medium: null, chain: null, long: null}
prior_predictive:
  batch: 3 # tasks a step, for each of training.threads
  max_rows: 2048
max_fraction: 0.2
