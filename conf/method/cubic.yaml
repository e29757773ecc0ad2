cubic:
  _target_: avu.unlearners.gaussian.Cubic
