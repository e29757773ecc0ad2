importance:
  _target_: avu.unlearners.importance.Importance
