draws: 128 # of W_l, for methods that depend on it
cache_dir: outputs/references
confidence: 0.95
certificates: true
size_fractions: [0.003, 0.01, 0.03, 0.1, 0.2] # for the plot of KL against request size
audit_trials: 48
shadow_fits: 32
exact_requests: 9 # how many of the first requests are compared with the exact posterior
exact_draws: null # of each method, for that; null takes 200 to 10,000, and fewer on a long table
nuts_requests: 1 # how many of those also get NUTS, which gives the bracket's upper end
nuts_draws: 1000 # in each of four chains; 0 skips NUTS
policy: false # true measures the network as `forget` uses it, with its fallback
