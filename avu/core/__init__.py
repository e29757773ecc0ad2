"""The values that every layer shares: arrays, Gaussians and rows."""
