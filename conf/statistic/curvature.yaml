# Also the posterior precision, but no mean.
defaults:
  - override /tasks: small
rung: curvature
requests: 10 # of each kind, since each is evaluated at many draws of W_l
