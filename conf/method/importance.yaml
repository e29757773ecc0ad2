importance:
  _target_: importance
