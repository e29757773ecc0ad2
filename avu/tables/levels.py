"""A column's levels: how a table's cells are matched to them, and their order in a formula.

The order follows from the levels that have rows now, so it says nothing of those that were erased.
"""

import math
import re
from collections import ChainMap, Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from avu.core.errors import InputError
from avu.tables.cells import Column, VersionedCell, meaning
from avu.tables.expressions import reference_of
from avu.tables.numbers import missing_cells
from avu.tables.table import MISSING, Table

MISSING_LEVEL = "(missing)"
_NUMBER = re.compile(r"-?\d+(\.\d+)?(e[-+]\d+)?")


def levels_of(table: Table, name: str) -> Column:
    """Gives each row's level in a column: its text, or `MISSING_LEVEL` if it is missing."""
    text = table.text(name)
    return np.where(missing_cells(text), MISSING_LEVEL, text)


def codes_of(
    table: Table,
    name: str,
    cells: Column,
    known: list[str],
    unknown: str | None,
    places: Any = slice(None),
) -> Column:
    """Converts cells to their positions among the known levels.

    Args:
        table, name: Where the cells came from, for a message.
        cells: The levels to look up.
        known: The model's levels, in order.
        unknown: How the error for any other level ends. With None, such a level gets the code -1.
        places: Which of `cells` each row has, if they are not already one for each row.

    Returns:
        The code of each row.
    """
    position = {level: i for i, level in enumerate(known)}
    codes = np.fromiter((position.get(cell, -1) for cell in cells), int, len(cells))[places]
    if unknown and len(bad := np.flatnonzero(codes < 0)):
        raise InputError(f"{table.where(bad[0], name)}: {cells[places][bad[0]][:40]!r} {unknown}")
    return codes


def spelt_as(table: Table, levels: Mapping[str, list[str] | None]) -> Table:
    """Gives a cell the model's own name for its level, where it has just one of that meaning.

    A CSV file may write the level 1 as 1.0, and a day without its midnight. Nor can it say that NA
    is a declared category.

    Args:
        table: It may lack some of the columns.
        levels: Those that the model has, by column.
    """
    columns = {}
    for name, known in levels.items():
        if not (known and table.has(name)):
            continue
        cells = table.text(name)
        names: dict[str, str] = {na: VersionedCell.of(na, na) for na in MISSING.intersection(known)}
        if new := set(cells).difference(known, MISSING):
            meanings = list(map(meaning, known))
            counts = Counter(meanings)
            single = {m: own for m, own in zip(meanings, known, strict=True) if counts[m] == 1}
            for cell in new:
                if found := single.get(meaning(cell)) or single.get(getattr(cell, "first", None)):
                    names[cell] = found
        if names:
            respelt = np.fromiter((names.get(cell, cell) for cell in cells), object, len(cells))
            columns[table.resolve(name)] = respelt
    return replace(table, columns=ChainMap(columns, table.columns)) if columns else table  # type: ignore[arg-type]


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
    """Moves the levels in `first` to the front, and otherwise keeps the order."""
    return sorted(levels, key=lambda level: level not in first)


def names_no_level(factor: str, levels: Collection[str]) -> bool:
    """Says whether a factor names a reference that is not a level, nor 0 or -1."""
    return reference_of(factor) not in (None, "0", "-1", *levels)


def _by_value(level: str) -> tuple[bool, float, str]:
    """Gives a key that sorts numbers by value, as statsmodels does, and missing last."""
    return level == MISSING_LEVEL, float(level) if _NUMBER.fullmatch(level) else math.inf, level
