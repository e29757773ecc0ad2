# @package _global_
# The banknote experiment of Nguyen, Low and Jaillet (2020). Give the UCI table as data.path.
defaults: [moons, _self_]
recipe:
  setup: table
  erased: null # a file that lists row numbers from zero, under a header; else random rows
data: {path: '???', target: class, prior_scale: 100}
requests: {fraction: 0.3}
