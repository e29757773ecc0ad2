none:
  _target_: avu.unlearners.unlearner.Unchanged
