influence:
  _target_: avu.unlearners.influence.Influence
