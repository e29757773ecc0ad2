none:
  _target_: unchanged
