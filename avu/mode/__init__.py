"""Wide models at their mode: a request in O(m d^2), and a proved bound on its error.

It is NumPy, since the work is a few large products, and nothing then waits to be compiled.
"""
