"""Recognises the rows of an array, which have no IDs and may have come through a pipeline.

A transform such as PCA gives a row other last digits each time. So values are rounded to a grid
before they are fitted, and a value that lands close to a rounding boundary is tried on both sides.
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
    """Chooses the step to which each float32 column is rounded, or None for another dtype.

    The step is a power of two, at most 1/512 of the median of the column's nonzero distances from
    its median. That choice is too coarse to reveal any one row.
    """
    if x.dtype != np.float32:
        return None
    gaps = np.abs(x - np.median(x, 0))
    spreads = [np.median(gap[gap > 0]) if gap.any() else 1.0 for gap in gaps.T]
    return np.ldexp(1.0, np.frexp(spreads)[1] - 1 - _GRID_BITS)


def columns_of(x: Design, grid: Grid = None) -> Columns:
    """Splits a matrix into the columns x0, x1 and so on, rounded to the grid if there is one."""
    values = x.astype(np.float64) if grid is None else np.rint(x / grid) * grid
    return {f"x{i}": column for i, column in enumerate(values.T)}


@dataclass(frozen=True)
class Roster:
    """Which rows of the fitted array are still in the model.

    Attributes:
        digests: The hash of the row at each position, or an empty one if it is not in the model.
        grid: What the values were rounded to.
        ambiguous: Whether a row was erased while an identical one stayed. Which row it was is not
            kept, since the other would give its values away.
    """

    digests: Digests
    grid: Grid
    ambiguous: bool = False

    @classmethod
    def of(
        cls, ledger: Ledger, x: Design, others: Columns, counted: Bool[np.ndarray, " n"], grid: Grid
    ) -> Self:
        """Makes the roster of a model that has just been fitted to an array.

        Args:
            ledger: The model.
            x, others: The features of the fitted rows, and their target and weight columns.
            counted: Which rows of the user's array those are. The rest had a weight of zero.
            grid: What the features were rounded to.
        """
        digests = np.zeros(len(counted), DIGEST)
        digests[counted] = _digests(ledger, columns_of(x, grid) | others)
        return cls(digests, grid)

    def recognised(
        self, ledger: Ledger, x: Design, others: Columns, label: str
    ) -> tuple[Columns, Digests]:
        """Finds rows in the model, allowing for changes in their last digits.

        Args:
            ledger: The model.
            x, others: The rows' features, and their target and weight columns.
            label: What an error message calls the array.

        Returns:
            The columns exactly as they were fitted, and the rows' hashes.

        Raises:
            RowsError: If a row is not in the model.
        """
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
        """Takes a request's rows off the roster.

        Args:
            digests: The hashes of the request's rows that are `counted`.
            positions: Where all its rows were in the fitted array, or None to go by values alone.
            counted: Which of the request's rows have a weight that is not zero.

        Returns:
            The new roster, and the text of a warning if rows that were found by value leave
            identical ones behind.

        Raises:
            InputError: If the positions are wrong, or are needed and were not given.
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
        """Drops the hashes of rows that were erased directly from the `FittedModel`."""
        held = _among(ledger.index.digests, self.digests)
        return replace(self, digests=np.where(held, self.digests, b""))

    def _by_value(self, digests: Digests) -> tuple[Positions, int]:
        """Gives the first positions that hold these rows, and how many identical ones stay."""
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
        """Gives every way to round the `count` cells that are nearest a rounding boundary."""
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
    prep, table = ledger.preprocessor, read_table(columns)
    return row_digests(ledger.key, prep.schema, table, prep.schema.encode(table, prep.model))


def _among(in_order: Digests, digests: Digests) -> Bool[np.ndarray, " n"]:
    return in_order[in_order.searchsorted(digests).clip(max=len(in_order) - 1)] == digests


def _refusal(row: int, label: str, cause: str) -> RowsError:
    place = f"row {row} of {label} (counting from 0)"
    return RowsError(f"{place} is not in the model. {cause}", [place])
