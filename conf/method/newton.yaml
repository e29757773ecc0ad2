newton:
  _target_: newton
