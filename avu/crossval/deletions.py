"""Deletions as changes to the weights of one fixed set of likelihood terms."""

import functools
from dataclasses import dataclass

import numpy as np

from avu.models.autoregressive import Autoregressive
from avu.stored.state import Frame
from avu.values.precision import Array
from avu.values.rows import Rows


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
