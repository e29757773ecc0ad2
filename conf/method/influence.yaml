influence:
  _target_: influence
