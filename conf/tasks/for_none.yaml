defaults: [small]
