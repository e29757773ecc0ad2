"""The order of a formula factor's levels, whose first is its reference.

The order follows from the levels that have rows now, so it says nothing of those that were erased.
"""

import math
import re
from collections.abc import Collection, Sequence

from avu.tables.formula import reference_of

MISSING_LEVEL = "(missing)"
_NUMBER = re.compile(r"-?\d+(\.\d+)?(e[-+]\d+)?")


def in_order(
    factor: str, before: Sequence[str], levels: Collection[str], declared: Sequence[str] = ()
) -> list[str]:
    """Orders a factor's levels as a fit to the rows that have them would.

    Args:
        factor: Its name in the formula, which may name the reference.
        before: Its levels until now. If they are not sorted, an order was declared, and it is kept.
        levels: Those that have rows.
        declared: The categories of the table that brings new levels, which give those their places.

    Returns:
        The reference level, and then the others.
    """
    named = reference_of(factor)
    known = [level for level in before if level not in (named, MISSING_LEVEL)]
    if named == "-1" and named not in before:
        known = known[1:] + known[:1]
    agrees = [level for level in declared if level in known] == known
    if not (declared and agrees):
        declared = [] if known == sorted(known, key=_by_value) else known
    places = {level: i for i, level in enumerate(declared)}
    order = sorted(map(str, levels), key=lambda own: (places.get(own, math.inf), _by_value(own)))
    # As in statsmodels, -1 is the last level unless a level has that name.
    last = [level for level in order if level != MISSING_LEVEL][-1:] if named == "-1" else []
    return with_first([named] if named in levels else last, order)


def with_first(first: Sequence[str | None], levels: Sequence[str]) -> list[str]:
    return sorted(levels, key=lambda level: level not in first)


def names_no_level(factor: str, levels: Collection[str]) -> bool:
    """Whether its reference is neither one of these levels, nor the first or the last by place."""
    return reference_of(factor) not in (None, "0", "-1", *levels)


def _by_value(level: str) -> tuple[bool, float, str]:
    """Numbers by value, as statsmodels has them, and the missing level last."""
    return level == MISSING_LEVEL, float(level) if _NUMBER.fullmatch(level) else math.inf, level
