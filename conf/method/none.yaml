none:
  _target_: avu.unlearners.gaussian.Unchanged
