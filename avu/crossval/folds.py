"""Which rows each fold scores and deletes, as weights on one fixed set of likelihood terms."""

import functools
import hashlib
import numbers
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from avu.core.arrays import Array
from avu.core.rows import Rows
from avu.errors import InputError
from avu.fitted.frame import Frame
from avu.models.autoregressive import Autoregressive
from avu.tables.numbers import is_numeric, missing_cells, read_numbers
from avu.tables.table import Table, check_limit

MAX_FOLDS, MAX_STEPS = 100_000, 2_000
_EMPTY = -1


class Folds(NamedTuple):
    """With Z(e) the evidence of the rows that deletion e leaves, fold i has

        elpd_i = log Z(deletions[inner[i]]) - log Z(deletions[outer[i]]).

    An inner index of -1 deletes nothing. Only leaving out the future needs any other.
    """

    kind: str
    labels: Any
    members: list[Array]
    deletions: list[Array]
    outer: Array
    inner: Array

    @classmethod
    def disjoint(cls, kind: str, labels: Any, members: list[Array]) -> "Folds":
        if len(members) < 2:
            raise InputError("cross-validation needs at least two folds, but there is only one")
        check_limit(len(members), MAX_FOLDS, "folds", "use K folds instead")
        return cls(
            kind, labels, members, members, np.arange(len(members)), np.full(len(members), _EMPTY)
        )

    def fingerprint(self, targets: Array) -> str:
        """Equal for two results if they predict the same values from the same rows."""
        digest = hashlib.sha256(np.ascontiguousarray(targets).tobytes())
        for part in (*self.members, *self.deletions):
            digest.update(np.r_[len(part), part].astype("<i8").tobytes())
        return digest.hexdigest()


def one_row_each(labels: Any) -> Folds:
    check_limit(len(labels), MAX_FOLDS, "folds", "use K folds instead")
    return Folds.disjoint("leave-one-out", labels, list(np.arange(len(labels))[:, None]))


def by_group(table: Table, column: str) -> Folds:
    """In the order in which the groups first appear."""
    values = labels_in(table, column)
    _, first, codes = np.unique(values, return_index=True, return_inverse=True)
    order = np.argsort(first)
    members = _split(codes)
    return Folds.disjoint("leave-group-out", values[first[order]], [members[i] for i in order])


def at_random(count: int, n_rows: int, groups: Folds | None, seed: int) -> Folds:
    """`count` folds of nearly equal numbers of rows, or of whole groups."""
    units = groups.members if groups else np.arange(n_rows)[:, None]
    if not (isinstance(count, numbers.Integral) and 2 <= count <= len(units)):
        raise InputError(
            f"folds must be a column, or a number from 2 to {len(units)}, not {count!r}"
        )
    parts = np.array_split(np.random.default_rng(seed).permutation(len(units)), count)
    members = [np.sort(np.concatenate([units[i] for i in part])) for part in parts]
    return Folds.disjoint("K-fold", np.arange(count), members)


def into_the_future(table: Table, column: str, min_train: int, horizon: int) -> Folds:
    """Rows with equal times form one step. Each fold predicts `horizon` steps from all before."""
    labels = labels_in(table, column)
    _, first, steps = np.unique(_times(table, column), return_index=True, return_inverse=True)
    check_limit(len(first), MAX_STEPS, "time steps", "group them into longer ones")
    if not all(isinstance(count, numbers.Integral) and count > 0 for count in (min_train, horizon)):
        raise InputError("min_train and horizon must be whole numbers of steps, at least 1")
    starts = np.arange(min_train, len(first) - horizon + 1)
    if len(starts) < 2:
        raise InputError(
            f"{column!r} has {len(first)} steps, too few for two folds with min_train={min_train} "
            f"and horizon={horizon}"
        )
    ends = starts + horizon
    return Folds(
        "leave-future-out",
        labels[first[starts]],
        [np.flatnonzero((steps >= start) & (steps < start + horizon)) for start in starts],
        [np.flatnonzero(steps >= start) for start in range(min_train, len(first))],
        starts - min_train,
        np.where(ends < len(first), ends - min_train, _EMPTY),
    )


def labels_in(table: Table, column: str) -> Array:
    values = table.column(column)
    if len(bad := np.flatnonzero(missing_cells(values))):
        raise InputError(
            f"{table.where(bad[0], column)}: the label is missing; every row needs one"
        )
    return values


def _times(table: Table, column: str) -> Array:
    values = table.column(column)
    if is_numeric(values):
        return read_numbers(table, column)
    try:
        return values.astype("datetime64[us]")
    except ValueError as error:
        raise InputError(
            f"column {column!r} cannot be put in order; use numbers, or dates such as 2024-01-31"
        ) from error


def _split(codes: Array) -> list[Array]:
    return np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])


@dataclass(frozen=True)
class Deletions:
    """Deletion i switches off the terms `removed[i]`, and switches on `added[i]`.

    Terms are added only in a series, where the rows after a gap get new ones.
    """

    terms: Rows
    removed: list[Array]
    added: list[Array]

    @classmethod
    def of(cls, frame: Frame, raw: Rows, parts: list[Array]) -> "Deletions":
        model = frame.model
        if not isinstance(model, Autoregressive):
            return cls(frame.scaled(raw), parts, [np.zeros(0, int)] * len(parts))
        series = model.series(frame.scaling.apply(raw), raw)
        times, rows = list(series), {time: row for row, time in enumerate(series)}
        wanted, removed, added = [(time, series) for time in times], [], []
        for part in parts:
            leaving = {times[row] for row in part}
            affected = model.affected(leaving, series.__contains__)
            rest = {time: value for time, value in series.items() if time not in leaving}
            removed.append(np.r_[part, [rows[time] for time in affected]].astype(int))
            added.append(len(wanted) + np.arange(len(affected)))
            wanted += [(time, rest) for time in affected]
        return cls(model.terms(wanted).without(slice(len(times), None)), removed, added)

    def __len__(self) -> int:
        return len(self.removed)

    def weights(self, i: int) -> Array:
        weights = self.terms.weight.copy()
        weights[self.removed[i]], weights[self.added[i]] = 0.0, 1.0
        return weights

    def retained(self, i: int) -> Rows:
        return self.terms._replace(weight=self.weights(i))

    def changes(self, chosen: Array) -> Rows:
        """For each deletion, terms whose loss sums to -log p(D_e | W, D_r), in one padded shape."""
        index, signs = (
            np.zeros((len(chosen), self.widest), int),
            np.zeros((len(chosen), self.widest)),
        )
        for slot, i in enumerate(chosen):
            out, both = len(self.removed[i]), np.r_[self.removed[i], self.added[i]]
            index[slot] = both[0]
            index[slot, : len(both)] = both
            signs[slot, :out], signs[slot, out : len(both)] = 1.0, -1.0
        return self.terms.take(index)._replace(weight=signs)

    @functools.cached_property
    def widest(self) -> int:
        return max(len(out) + len(into) for out, into in zip(self.removed, self.added, strict=True))
