"""Tasks: tables D and requests D_e, in fixed, masked shapes."""
