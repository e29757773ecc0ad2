cubic:
  _target_: avu.unlearners.cubic.Cubic
