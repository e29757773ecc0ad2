influence:
  _target_: avu.unlearners.gaussian.Influence
