"""The state of a fitted model, and the statistic T(D) that it keeps of the rows."""
