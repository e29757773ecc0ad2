defaults: [standard, _self_]
audit_trials: 200
shadow_fits: 128
nuts_draws: 4000
