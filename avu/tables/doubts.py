"""Tables that can be fitted, but probably do not mean what the fit would take them to mean."""

import re
import warnings
from collections.abc import Iterable

import numpy as np

from avu.core.rows import ABSENT
from avu.errors import AvuWarning, InputError
from avu.tables.numbers import missing_cells
from avu.tables.schema import Schema
from avu.tables.table import Table, TypedNumber

# What spreadsheets and pivot tables call a row that summarises others, in several languages.
_SUMMARY = re.compile(
    r"((.+ )?(sub-?)?total[es]?|totaal|sum|summe|gesamt\w*|all|mean|average|median)( ?[:(].*)?",
    re.IGNORECASE,
)
# Chosen: a footer's length, how far rounding for display moves a total, and how many terms of a
# like size make a sum unlikely to be chance.
_FOOTER_ROWS, _ROUNDING, _TERMS = 3, 1e-3, 5
# e^40 is 2e17, more than any exposure. A log likelihood ratio of 3 is odds of 20 to 1.
_MAX_LOG_EXPOSURE, _EVIDENCE = 40, 3


def check_totals(parts: Iterable[Table], schema: Schema) -> None:
    """Refuse a first or last row with a total's label and value. Either alone may be chance."""
    names = [name for name, levels in schema.features.items() if levels is None]
    names += [schema.target] if schema.numeric_target else []
    sums, squares, ends = 0.0, 0.0, list[tuple[Table, int, np.ndarray]]()
    for table in filter(len, parts):
        values = np.array([schema.numbers(table, name) for name in names]).reshape(-1, len(table))
        values[values == ABSENT] = 0
        sums, squares = sums + values.sum(1), squares + (values**2).sum(1)
        rows = [0, *range(len(table))[-_FOOTER_ROWS:]]
        found = [(table, row, values[:, row]) for row in rows]
        ends = [(ends or found)[0], *found[1:]]
    for table, row, own in ends:
        equal = np.abs(sums - 2 * own) < _ROUNDING * np.abs(own)
        signs = [
            f"is labelled {cells[row]!r}"
            for name, cells in table.columns.items()
            if _SUMMARY.fullmatch(str(cells[row]))
            and (name == schema.id or np.count_nonzero(cells == cells[row]) == 1)
        ][:1]
        # The ratio of the squares counts the terms. A labelled row needs no such evidence.
        equal &= bool(signs) | (own**2 >= _TERMS * (squares - own**2))
        signs += [f"holds the sum of column {names[i]!r}" for i in np.flatnonzero(equal)[:1]]
        message = f"{table.where(row)} {' and '.join(signs)}, like a totals row"
        if len(signs) == 2:
            raise InputError(f"{message}; remove it, and any subtotals")
        if signs:
            _warn(f"{message}, but is fitted as data; remove any totals and subtotals")


def check_offset(table: Table, schema: Schema) -> None:
    """Warn if counts y follow the offset x itself much better than they follow exp(x).

    With only an intercept, the log likelihood ratio is sum_i y_i log(p_i / q_i), with p = x / sum x
    and q = softmax(x). It is divided by Pearson's dispersion, as in a quasi-likelihood test.
    """
    x, y = schema.numbers(table, str(schema.offset)), schema.numbers(table, schema.target)
    if x.min() < 0 or not y[x > 0].sum() > 0:
        return
    x, y = x[x > 0], y[x > 0]
    ratio = y @ (np.log(x / x.sum()) - x + np.logaddexp.reduce(x))
    expected = y.sum() * x / x.sum()
    dispersion = max(1, np.mean((y - expected) ** 2 / expected))
    if x.max() > _MAX_LOG_EXPOSURE or ratio > _EVIDENCE * dispersion:
        _warn(
            f"the offset {schema.offset!r}, which reaches {x.max():g}, looks like an exposure that "
            "was not logged; an offset must be the natural log of the exposure"
        )


def check_codes(table: Table, name: str) -> None:
    """Warn of a numeric feature that is whole numbers stored as text, as codes often are."""
    cells = table.column(name)
    if not table.typed or cells.dtype != object or TypedNumber in map(type, cells):
        return
    cells = cells[~missing_cells(cells)]
    if len(cells) and all(cell.removeprefix("-").isdecimal() for cell in cells):
        _warn(
            f"column {name!r} holds whole numbers as text, such as {cells[0]!r}, and is fitted as "
            "a number; if they are codes, name it in categorical, and otherwise store it as numbers"
        )


def _warn(message: str) -> None:
    warnings.warn(message, AvuWarning, stacklevel=3)
