"""Methods that take rows out of a fitted model.

An `Unlearner` reads the learned model W_l, the stored statistic T(D) and the erased rows D_e, and
never the retained rows. A `Repair` reads the retained rows, to bring the result nearer to a refit.
"""
