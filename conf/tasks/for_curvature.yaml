# What statistic=curvature trains on, by another name.
defaults: [small]
