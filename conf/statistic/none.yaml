# The number of rows and the prior.
defaults:
  - override /tasks: small
rung: none
requests: 10 # of each kind, since each is evaluated at many draws of W_l
