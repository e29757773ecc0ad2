newton:
  _target_: avu.unlearners.unlearner.Newton
