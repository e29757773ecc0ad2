"""Mixed models, with the effects of their groups integrated out."""
