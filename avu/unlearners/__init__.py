"""Unlearners: (W_l, T(D), D_e) -> a posterior and a status. None of them sees the retained rows."""
