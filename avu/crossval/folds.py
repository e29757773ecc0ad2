"""The schemes of cross-validation: which rows each fold scores, and which it deletes.

A deletion is expressed as weights on one fixed set of likelihood terms, so that every fold shares
the same compiled code.
"""

import functools
import hashlib
import numbers
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from avu.core.arrays import Array, PerRow, Positions
from avu.core.errors import InputError
from avu.core.rows import Rows
from avu.models.autoregressive import Autoregressive
from avu.store.preprocessor import Preprocessor
from avu.tables.numbers import grouped_rows, is_numeric, labels_of, read_numbers
from avu.tables.table import Table, check_limit

# Limits chosen by hand, since the work can be quadratic in either.
MAX_FOLDS, MAX_STEPS = 100_000, 2_000


class Folds(NamedTuple):
    """A scheme of cross-validation.

    With Z(e) the marginal likelihood of the rows that the deletion e leaves, fold i has the log
    predictive density

        elpd_i = log Z(deletions[inner[i]]) - log Z(deletions[outer[i]]).

    Attributes:
        kind: The scheme's name, such as "leave-one-out".
        labels: What the result calls each fold.
        members: The positions of the rows that each fold scores.
        deletions: The positions of the rows that each deletion takes out.
        outer: For each fold, the deletion that leaves only the rows which it predicts from.
        inner: For each fold, the deletion that leaves those rows and its own. The index -1 deletes
            nothing, and only leaving out the future needs any other.
    """

    kind: str
    labels: Any
    members: list[Positions]
    deletions: list[Positions]
    outer: Positions
    inner: Positions

    @classmethod
    def disjoint(cls, kind: str, labels: Any, members: list[Positions]) -> "Folds":
        """Builds a scheme in which each fold deletes exactly the rows that it scores.

        Raises:
            InputError: If there are fewer than two folds, or more than `MAX_FOLDS`.
        """
        if len(members) < 2:
            raise InputError("cross-validation needs at least two folds, but there is only one")
        check_limit(len(members), MAX_FOLDS, "folds", "use K folds instead")
        outer = np.arange(len(members))
        return cls(kind, labels, members, members, outer, np.full_like(outer, -1))

    def fingerprint(self, targets: PerRow) -> str:
        """Returns a hash of the targets and of the rows that each fold scores and deletes.

        Two results can be compared only if theirs are equal.
        """
        digest = hashlib.sha256(np.ascontiguousarray(targets).tobytes())
        for part in (*self.members, *self.deletions):
            digest.update(np.r_[len(part), part].astype("<i8").tobytes())
        return digest.hexdigest()


def one_row_each(labels: Any) -> Folds:
    """Builds the leave-one-out scheme, given a label for each row."""
    check_limit(len(labels), MAX_FOLDS, "folds", "use K folds instead")
    return Folds.disjoint("leave-one-out", labels, list(np.arange(len(labels))[:, None]))


def by_group(table: Table, column: str) -> Folds:
    """Builds a fold for each value of a column, in the order in which the values first appear."""
    return Folds.disjoint("leave-group-out", *grouped_rows(table, column))


def at_random(count: int, n_rows: int, groups: Folds | None, seed: int) -> Folds:
    """Builds a K-fold scheme of random folds that are nearly equal in rows, or in whole groups.

    Args:
        count: The number of folds.
        n_rows: The number of rows in the table.
        groups: Groups of rows that must stay together, from `by_group`, or None.
        seed: It fixes the split.

    Raises:
        InputError: Unless `count` is a whole number from 2 to the number of rows or groups.
    """
    units = groups.members if groups else np.arange(n_rows)[:, None]
    if not (isinstance(count, numbers.Integral) and 2 <= count <= len(units)):
        raise InputError(
            f"folds must be a column, or a number from 2 to {len(units)}, not {count!r}"
        )
    parts = np.array_split(np.random.default_rng(seed).permutation(len(units)), count)
    members = [np.sort(np.concatenate([units[i] for i in part])) for part in parts]
    return Folds.disjoint("K-fold", np.arange(count), members)


def into_the_future(table: Table, column: str, min_train: int, horizon: int) -> Folds:
    """Builds the leave-future-out scheme, in which each fold is predicted from its past.

    Args:
        table: The rows.
        column: Its times, as numbers or ISO dates. Rows with equal times form one step.
        min_train: The number of steps before the first fold.
        horizon: The number of steps that each fold predicts. Successive folds start one step apart,
            so they overlap if it is above 1.

    Raises:
        InputError: If the times cannot be ordered, make more than `MAX_STEPS` steps or too few for
            two folds, or if `min_train` or `horizon` is not a positive whole number.
    """
    labels = labels_of(table, column)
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
        np.where(ends < len(first), ends - min_train, -1),
    )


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


@dataclass(frozen=True)
class Deletions:
    """Deletions of rows, each as a change of weights on one shared set of likelihood terms.

    Usually a term is a row. In an autoregressive model, the rows after a gap depend on other
    earlier rows than before, so a deletion also replaces their terms with new ones.

    Attributes:
        terms: Every term that any deletion needs. Those that a deletion adds have weight zero.
        removed, added: For each deletion, the positions of the terms that it switches off and on.
    """

    terms: Rows
    removed: list[Positions]
    added: list[Positions]

    @classmethod
    def plain(cls, terms: Rows, parts: list[Positions]) -> "Deletions":
        """Builds deletions that each switch off one of `parts`, and add no terms."""
        return cls(terms, parts, [np.zeros(0, int)] * len(parts))

    @classmethod
    def of(cls, prep: Preprocessor, raw: Rows, parts: list[Positions]) -> "Deletions":
        """Builds the deletions for a model, with any terms that an autoregression adds.

        Args:
            prep: The fit's model and scaling.
            raw: All the rows, before scaling.
            parts: The positions of the rows that each deletion takes out.
        """
        model = prep.model
        if not isinstance(model, Autoregressive):
            return cls.plain(prep.scaled(raw), parts)
        series = model.series(prep.scaling.apply(raw), raw)
        times, rows = list(series), {time: row for row, time in enumerate(series)}
        wanted, removed, added = [(time, series) for time in times], [], list[Positions]()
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

    def retained(self, i: int) -> Rows:
        """Returns all the terms, with the weights that they have after deletion i."""
        weight = np.array(self.terms.weight)
        weight[self.removed[i]], weight[self.added[i]] = 0.0, 1.0
        return self.terms._replace(weight=weight)

    def changes(self, chosen: Positions) -> Rows:
        """Returns what each of some deletions changes, stacked and padded to one shape.

        Removed terms have weight 1 and added ones -1, so a deletion's weighted loss is -log p(D_e |
        W, D_r), for its deleted rows D_e and retained rows D_r.
        """
        index = [np.resize(np.r_[self.removed[i], self.added[i]], self.widest) for i in chosen]
        counts = [(len(self.removed[i]), len(self.added[i]), self.widest) for i in chosen]
        signs = [np.repeat([1.0, -1.0, 0.0], count)[: self.widest] for count in counts]
        return self.terms.take(np.array(index))._replace(weight=np.array(signs))

    @functools.cached_property
    def widest(self) -> int:
        """The most terms that any one deletion removes and adds together."""
        return max(len(out) + len(into) for out, into in zip(self.removed, self.added, strict=True))
