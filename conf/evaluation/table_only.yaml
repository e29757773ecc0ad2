defaults: [standard, _self_]
certificates: false
size_fractions: []
audit_trials: 0
exact_requests: 3
nuts_draws: 0
