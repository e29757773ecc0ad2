newton:
  _target_: avu.unlearners.gaussian.Newton
