influence:
  _target_: avu.unlearners.unlearner.Influence
