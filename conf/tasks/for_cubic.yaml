defaults: [simulated]
