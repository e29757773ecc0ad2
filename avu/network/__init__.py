"""The network: invariants of a request in, coefficients of a correction out."""
