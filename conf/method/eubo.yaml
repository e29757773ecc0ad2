eubo:
  _target_: per_request_eubo
  threshold: 0.0 # lambda of the adjusted likelihood
  family: full # or diagonal
  alpha: 1.0 # the order of the Renyi divergence; 1 is the KL
