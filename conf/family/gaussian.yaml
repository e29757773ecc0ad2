# The network has its first stage alone.
name: gaussian
