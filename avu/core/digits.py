"""Rounding a figure so that a bound stays a bound."""

import decimal


def rounded_up(value: float, digits: int = 2) -> float:
    """To so many significant digits."""
    context = decimal.Context(prec=digits, rounding=decimal.ROUND_CEILING)
    return float(context.create_decimal(repr(float(value))))
