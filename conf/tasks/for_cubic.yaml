# What statistic=cubic trains on, by another name.
defaults: [simulated]
