# Invariants in, and coefficients of a correction to the closed form out.
_target_: structured
width: 128
depth: 3
