importance:
  _target_: avu.unlearners.per_request.Importance
