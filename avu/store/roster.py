"""Recognising the rows of an array, which have no IDs and may have come through a pipeline.

A transform such as PCA gives a row other last digits each time. So values are fitted on a grid,
and a row that lands just across one of its lines is looked for on the other side.
"""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

import numpy as np
from jaxtyping import Bool, Float

from avu.core.arrays import Design, Positions, Vector
from avu.core.errors import InputError, RowsError
from avu.store.ledger import Ledger
from avu.store.row_index import DIGEST, Digests, row_digests
from avu.store.sums import VALUE_ROUNDING, canonical
from avu.tables.reading import read_table

# Each column's step. Without one, values are rounded only as in any model, to about 11 digits.
Grid: TypeAlias = Float[np.ndarray, " c"] | None
Columns: TypeAlias = dict[str, Any]

# Chosen by hand. A step is at most 2^-9 of a column's spread, which adds under a millionth to its
# variance, and is far above float32's noise. So many of a row's cells are tried on both sides.
_GRID_BITS, _DOUBTFUL_CELLS = 9, (2, 6, 12)
_NOT_FOUND = (
    "It was never there, is already erased, or differs from the fitted row by more than rounding. "
    "Behind a pipeline, give pipeline[:-1].transform(X). If a step's fit_transform gives other "
    "values than its transform, as a randomized PCA's does, fit that step first and wrap it in a "
    "FrozenEstimator, then fit the pipeline on the rows that stay. Nothing was changed"
)


def grid_for(x: Design) -> Grid:
    """For float32, a power of two for each column. It is too coarse to tell of any one row."""
    if x.dtype != np.float32:
        return None
    gaps = np.abs(x - np.median(x, 0))
    spreads = [np.median(gap[gap > 0]) if gap.any() else 1.0 for gap in gaps.T]
    return np.ldexp(1.0, np.frexp(spreads)[1] - 1 - _GRID_BITS)


def columns_of(x: Design, grid: Grid = None) -> Columns:
    """The columns x0, x1 and so on, each on its grid if there is one."""
    values = x.astype(np.float64) if grid is None else np.rint(x / grid) * grid
    return {f"x{i}": column for i, column in enumerate(values.T)}


@dataclass(frozen=True)
class Roster:
    """Which rows of the fitted array are still in the model.

    Attributes:
        digests: The hash of the row at each position, or an empty one if it is not in the model.
        grid: What the values were rounded to.
        ambiguous: Whether a row was erased while a twin stayed. Which row it was is
            not kept, since the twin would give its values away.
    """

    digests: Digests
    grid: Grid
    ambiguous: bool = False

    @classmethod
    def of(
        cls, ledger: Ledger, x: Design, others: Columns, counted: Bool[np.ndarray, " n"], grid: Grid
    ) -> Self:
        """For a model just fitted to these rows, which are the array's `counted` ones."""
        digests = np.zeros(len(counted), DIGEST)
        digests[counted] = _digests(ledger, columns_of(x, grid) | others)
        return cls(digests, grid)

    def recognised(
        self, ledger: Ledger, x: Design, others: Columns, label: str
    ) -> tuple[Columns, Digests]:
        """The rows exactly as they were fitted, and their hashes. A refusal calls them `label`."""
        columns = columns_of(x, self.grid)
        digests, held = _digests(ledger, columns | others).copy(), ledger.index.digests
        for row in np.flatnonzero(~_among(held, digests)).tolist():
            for count in _DOUBTFUL_CELLS:
                near = columns_of(self._nearby(x[row], count))
                same = {name: np.full(len(near["x0"]), own[row]) for name, own in others.items()}
                trials = _digests(ledger, near | same)
                if len(found := np.flatnonzero(_among(held, trials))):
                    break
            else:
                raise _refusal(row, label, _NOT_FOUND)
            digests[row] = trials[found[0]]
            for name, column in columns.items():
                column[row] = near[name][found[0]]
        return columns | others, digests

    def without(
        self, digests: Digests, positions: Any, counted: Bool[np.ndarray, " n"]
    ) -> tuple[Self, str | None]:
        """The roster after a request, and a warning if it leaves a twin behind.

        Args:
            digests: Of the request's rows that are `counted`.
            positions: The caller's, for all its rows, or None to go by their values alone.
            counted: The request's rows whose weight is not zero.
        """
        if positions is None:
            places, twins = self._by_value(digests)
        else:
            places, twins = self._checked(positions, len(counted))[counted], 0
            if len(wrong := np.flatnonzero(self.digests[places] != digests)):
                place = places[wrong[0]]
                cause = "held another row" if self.digests[place] else "is already erased"
                raise _refusal(wrong[0], "X", f"Position {place} {cause}. Nothing was changed")
        left = self.digests.copy()
        left[places] = b""
        # Whichever way this request came, its replay by value would find the twin.
        stays = bool(_among(np.sort(digests), left).any())
        doubt = (
            f"{twins} rows that stay are identical to erased ones, so a repeated request could "
            "erase a twin. Of identical rows the first was erased. Later requests need positions"
        )
        new = replace(self, digests=left, ambiguous=self.ambiguous or stays)
        return new, doubt if twins else None

    def within(self, ledger: Ledger) -> Self:
        """Without the hashes of rows that were erased from the model itself."""
        held = _among(ledger.index.digests, self.digests)
        return replace(self, digests=np.where(held, self.digests, b""))

    def _by_value(self, digests: Digests) -> tuple[Positions, int]:
        """The first positions that hold these rows, and how many more hold the same values."""
        if self.ambiguous:
            raise InputError(
                "an earlier request left a row behind that is identical to an erased one, so "
                "values alone cannot tell this request from a replay, which would erase the twin; "
                "say where the rows were in the fitted X, with positions=..."
            )
        wanted, places = Counter(digests.tolist()), []
        alike = np.flatnonzero(_among(np.sort(digests), self.digests))
        for place, digest in zip(alike, self.digests[alike].tolist(), strict=True):
            if wanted[digest]:
                wanted[digest] -= 1
                places.append(place)
        if extra := list(+wanted):
            cause = "The request repeats it more often than the model holds it. Nothing was changed"
            raise _refusal(digests.tolist().index(extra[0]), "X", cause)
        return np.array(places), len(alike) - len(places)

    def _checked(self, positions: Any, count: int) -> Positions:
        places, size = np.atleast_1d(positions), len(self.digests)
        whole = places.dtype.kind in "iu" and places.shape == (count,)
        if not (whole and len(set(places)) == count and 0 <= places.min() <= places.max() < size):
            raise InputError(
                f"positions must be {count} different whole numbers from 0 to {size - 1}, one for "
                "each row of X; for a mask, give np.flatnonzero(mask)"
            )
        return places

    def _nearby(self, cells: Vector, count: int) -> Design:
        """The row on its grid, with the cells that are closest to a line on either side of it."""
        row = np.asarray(cells, np.float64)
        step = np.ldexp(VALUE_ROUNDING, np.frexp(row)[1]) if self.grid is None else self.grid
        nearest = canonical(row) if self.grid is None else np.rint(row / step) * step
        distance = np.where(row == nearest, np.inf, step / 2 - np.abs(row - nearest))
        doubtful = np.argsort(distance)[:count]
        crossed = np.arange(2 ** len(doubtful))[:, None] >> np.arange(len(doubtful)) & 1
        trials = np.tile(nearest, (len(crossed), 1))
        trials[:, doubtful] += crossed * (np.sign(row - nearest) * step)[doubtful]
        return trials


def _digests(ledger: Ledger, columns: Columns) -> Digests:
    prep, table = ledger.snapshot.preprocessor, read_table(columns)
    return row_digests(ledger.key, prep.schema, table, prep.schema.encode(table, prep.model))


def _among(in_order: Digests, digests: Digests) -> Bool[np.ndarray, " n"]:
    return in_order[in_order.searchsorted(digests).clip(max=len(in_order) - 1)] == digests


def _refusal(row: int, label: str, cause: str) -> RowsError:
    place = f"row {row} of {label} (counting from 0)"
    return RowsError(f"{place} is not in the model. {cause}", [place])
