"""What every other package builds on: arrays, Gaussians, rows, errors, files and use of JAX."""
