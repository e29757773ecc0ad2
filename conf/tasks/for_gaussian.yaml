# What statistic=gaussian trains on, by another name.
defaults: [simulated]
