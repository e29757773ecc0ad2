draws: 128 # of W_l, for methods that depend on it
cache_dir: outputs/references
confidence: 0.95
certificates: true
size_fractions: [0.003, 0.01, 0.03, 0.1, 0.2] # for the plot of KL against request size
audit_trials: 48
shadow_fits: 32
nuts_draws: 0 # in each of four chains; 0 skips the bracket against the exact posterior
policy: false # true measures the network as `forget` uses it, with its fallback
