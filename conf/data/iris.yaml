defaults: [table, _self_]
name: iris
