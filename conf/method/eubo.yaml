eubo:
  _target_: avu.unlearners.eubo.PerRequestEubo
