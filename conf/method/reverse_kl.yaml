reverse_kl:
  _target_: reverse_kl
  threshold: 0.0 # lambda of the adjusted likelihood
  family: full # or diagonal
