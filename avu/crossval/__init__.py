"""Cross-validation by unlearning: each fold is taken out of one fit, in place of a refit.

Unlike an unlearner, it may read the retained rows.
"""
