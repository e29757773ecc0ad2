cubic:
  _target_: avu.unlearners.unlearner.Cubic
