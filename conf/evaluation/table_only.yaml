defaults: [standard, _self_]
certificates: false
size_fractions: []
audit_trials: 0
