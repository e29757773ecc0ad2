newton:
  _target_: avu.unlearners.newton.Newton
