"""The stored statistic T(D), and what it says about the retained rows."""
