# @package _global_
# Neither a mean nor W_l: nothing says where the posterior is.
defaults:
  - override /statistic: curvature
network: {with_draw: false}
