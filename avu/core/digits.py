"""Rounds a figure for display so that an upper bound stays an upper bound."""

import decimal


def rounded_up(value: float, digits: int = 2) -> float:
    """Rounds a value towards +infinity, to so many significant digits."""
    context = decimal.Context(prec=digits, rounding=decimal.ROUND_CEILING)
    return float(context.create_decimal(repr(float(value))))
