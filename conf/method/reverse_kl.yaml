reverse_kl:
  _target_: avu.unlearners.per_request.ReverseKl
  threshold: 0.0 # lambda of the adjusted likelihood
  family: full # or diagonal
