cubic:
  _target_: cubic
