defaults: [table, _self_]
name: simulated
