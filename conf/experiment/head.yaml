# @package _global_
# A softmax head on frozen features, at its mode. Give an .npz of x and y as data.path.
defaults: [wide, _self_]
recipe: {head: softmax, sizes: null, budget: null}
data: {name: digits, path: null, prior_scale: 0.3}
requests: {fraction: 0.1666667, count: 1}
