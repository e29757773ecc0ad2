# What statistic=none trains on, by another name.
defaults: [small]
