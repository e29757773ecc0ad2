"""Requests against trained ensembles, with the retrained ensembles that they should match."""

import functools
from dataclasses import dataclass

import numpy as np

from avu.core.arrays import Positions, Vectors
from avu.core.errors import ConvergenceError, InputError
from avu.core.rows import Rows
from avu.scrubbing.classifier import Seeds, Sgd
from avu.scrubbing.scrubs import Knowledge, Scrub, Scrubbed, knowledge_of, stored_sums
from avu.scrubbing.stand_ins import Moments, moments_of, stand_ins

KINDS = ("uniform", "mislabelled", "class")
# Chosen by hand: enough that drawing them adds little error.
_STAND_INS = 6000


@dataclass(frozen=True)
class Trial:
    """`known` and `retrained` have a first axis of seeds, which they share."""

    rows: Rows
    request: Positions
    erased: Rows
    known: Knowledge
    retrained: Vectors
    seeds: Seeds
    statistic: str
    n_classes: int

    @property
    def retained(self) -> Rows:
        return self.rows.without(self.request)

    @functools.cached_property
    def moments(self) -> Moments:
        """The part of T(D) that does not depend on the weights."""
        return moments_of(self.rows, self.n_classes, self.statistic)

    @functools.cached_property
    def stand_ins(self) -> Rows:
        return self.new_stand_ins()

    def new_stand_ins(self) -> Rows:
        """For the retained rows, made from T(D) and the erased rows alone."""
        left = self.moments.less(moments_of(self.erased, self.n_classes, self.statistic))
        return stand_ins(left, _STAND_INS, self.seeds[0])

    def scrubbed(self, learner: Sgd, method: Scrub, settings: dict[str, float]) -> Scrubbed:
        rows = getattr(self, method.source)
        values = {name: self.retrained.dtype.type(value) for name, value in settings.items()}
        return method.each_member(learner, self.known, rows, values)


@dataclass(frozen=True)
class Bench:
    learner: Sgd
    statistic: str
    fraction: float

    def request(
        self, rng: np.random.Generator, rows: Rows, kind: str, scale: float = 1.0
    ) -> tuple[Rows, Positions]:
        """The table to train on, which for `mislabelled` has those rows' labels changed."""
        if kind not in KINDS:
            raise InputError(f"unknown kind of request {kind!r}; choose from {', '.join(KINDS)}")
        if kind == "class":
            return rows, np.flatnonzero(rows.y == rng.choice(np.unique(rows.y)))
        n = len(rows.y)
        count = int(np.clip(round(scale * self.fraction * n), 1, n - 1))
        index = np.sort(rng.choice(n, count, replace=False))
        return self.relabelled(rng, rows, index) if kind == "mislabelled" else rows, index

    def relabelled(self, rng: np.random.Generator, rows: Rows, index: Positions) -> Rows:
        y, n_classes = rows.y.copy(), self.learner.model.n_outputs
        y[index] = (y[index] + rng.integers(1, n_classes, len(index))) % n_classes
        return rows._replace(y=y)

    def trial(self, rows: Rows, index: Positions, seeds: Seeds) -> Trial:
        known, retrained = self.known(rows, index, seeds), self.ensemble(rows.without(index), seeds)
        erased, n_classes = self._erased(rows, index), self.learner.model.n_outputs
        return Trial(rows, index, erased, known, retrained, seeds, self.statistic, n_classes)

    def known(self, rows: Rows, index: Positions, seeds: Seeds) -> Knowledge:
        model, learned = self.learner.model, self.ensemble(rows, seeds)
        stored, origins = (
            stored_sums(model, self.statistic, learned, rows),
            self.learner.origins(seeds),
        )
        return knowledge_of(model, learned, origins, stored, self._erased(rows, index))

    def _erased(self, rows: Rows, index: Positions) -> Rows:
        """One padded size serves most requests, so that they share compiled code."""
        share = max(self.fraction, 1 / self.learner.model.n_outputs)
        step = max(32, int(1.5 * len(rows.y) * share))
        slots = np.resize(index, -(-len(index) // step) * step)
        return rows.take(slots).without(slice(len(index), None))

    def ensemble(self, rows: Rows, seeds: Seeds) -> Vectors:
        weights = np.asarray(self.learner.ensemble(rows, seeds))
        if not np.isfinite(weights).all():
            raise ConvergenceError(
                "SGD diverged; scale the inputs, or lower recipe.sgd.learning_rate"
            )
        return weights


def new_seeds(rng: np.random.Generator, count: int) -> Seeds:
    return rng.integers(2**31, size=count)
