# @package _global_
# The moons experiment of Nguyen, Low and Jaillet (2020). Nothing is trained.
defaults:
  - override /network: structured
  - override /family: gaussian
  - override /method: [none, newton, cubic]
recipe:
  name: lambda_grid
  setup: moons
  thresholds: [0.5, 0.1, 1e-3, 1e-5, 1e-9, 0]
  families: [full, diagonal]
