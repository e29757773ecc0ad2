"""Cross-validation by unlearning. Unlike an unlearner, it may read the retained rows."""
