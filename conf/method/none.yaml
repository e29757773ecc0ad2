none:
  _target_: avu.unlearners.none.Unchanged
