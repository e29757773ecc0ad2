"""How code is run: precision, compilation, devices, and code from outside."""
