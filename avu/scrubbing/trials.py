"""Requests against trained ensembles, with the retrained ensembles that they should match."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from avu.core.arrays import Array
from avu.core.rows import Rows
from avu.errors import ConvergenceError, InputError
from avu.runtime.compilation import compiled
from avu.scrubbing.amortized import Description, ScrubTask, describe
from avu.scrubbing.classifier import Sgd
from avu.scrubbing.scrubs import Knowledge, Scrub, Scrubbed, knowledge_of, stored_sums
from avu.training.tasks import stack

KINDS = ("uniform", "mislabelled", "class")


class Trial(NamedTuple):
    """`known` and `retrained` have a first axis of seeds, which they share."""

    kind: str
    rows: Rows
    index: Array
    erased: Rows
    known: Knowledge
    retrained: Array
    seeds: Array

    @property
    def retained(self) -> Rows:
        return self.rows.without(self.index)

    def scrubbed(self, learner: Sgd, method: Scrub, settings: dict[str, float]) -> Scrubbed:
        rows = self.retained if method.reads_retained else self.erased
        values = {name: self.retrained.dtype.type(value) for name, value in settings.items()}
        return method.each_member(learner, self.known, rows, values)


@dataclass(frozen=True)
class Bench:
    learner: Sgd
    statistic: str
    fraction: float

    def request(self, rng: np.random.Generator, rows: Rows, kind: str) -> tuple[Rows, Array]:
        """The table to train on, which for `mislabelled` has those rows' labels changed."""
        if kind not in KINDS:
            raise InputError(f"unknown kind of request {kind!r}; choose from {', '.join(KINDS)}")
        if kind == "class":
            return rows, np.flatnonzero(rows.y == rng.choice(np.unique(rows.y)))
        n, n_classes = len(rows.y), self.learner.model.n_outputs
        index = np.sort(
            rng.choice(n, int(np.clip(round(self.fraction * n), 1, n - 1)), replace=False)
        )
        if kind == "mislabelled":
            rows = rows._replace(y=rows.y.copy())
            rows.y[index] = (rows.y[index] + rng.integers(1, n_classes, len(index))) % n_classes
        return rows, index

    def trial(self, kind: str, rows: Rows, index: Array, seeds: Array) -> Trial:
        learner, model = self.learner, self.learner.model
        learned, retrained = (self.ensemble(part, seeds) for part in (rows, rows.without(index)))
        # One padded size serves most requests, so that they share compiled code.
        step = max(32, int(1.5 * len(rows.y) * max(self.fraction, 1 / model.n_outputs)))
        slots = np.resize(index, -(-len(index) // step) * step)
        erased = rows.take(slots).without(slice(len(index), None))
        stored = stored_sums(model, self.statistic, learned, rows)
        known = knowledge_of(model, learned, learner.origins(seeds), stored, erased)
        return Trial(kind, rows, index, erased, known, retrained, seeds)

    def ensemble(self, rows: Rows, seeds: Array) -> Array:
        weights = np.asarray(self.learner.ensemble(rows, seeds))
        if not np.isfinite(weights).all():
            raise ConvergenceError(
                "SGD diverged; scale the inputs, or lower recipe.sgd.learning_rate"
            )
        return weights


def new_seeds(rng: np.random.Generator, count: int) -> Array:
    return rng.integers(2**31, size=count)


@dataclass(frozen=True)
class ScrubSampler:
    """Training tasks: random tables from `pool`, each with a request, a seed and its retrain."""

    bench: Bench
    pool: Rows
    n_rows: int
    kinds: Sequence[str]
    lambdas: Sequence[float]
    batch_size: int

    @property
    def model(self) -> Sgd:
        return self.bench.learner

    def table(self, rng: np.random.Generator) -> ScrubTask:
        rows = self.pool.take(rng.choice(len(self.pool.y), self.n_rows, replace=False))
        kind = str(rng.choice(self.kinds))
        trial = self.bench.trial(kind, *self.bench.request(rng, rows, kind), new_seeds(rng, 1))
        description = jax.device_get(_describe_first(self.model, trial.known, trial.erased))
        return ScrubTask(
            description, np.asarray(trial.known.origin)[0], trial.retrained[0], trial.retained, 0, 0
        )

    def batches(
        self, rng: np.random.Generator, tables: Sequence[ScrubTask], count: int
    ) -> Iterable[ScrubTask]:
        """One at a time, since each holds several copies of a network's weights."""
        return (self._batch(rng, tables) for _ in range(count))

    def _batch(self, rng: np.random.Generator, tables: Sequence[ScrubTask]) -> ScrubTask:
        logs = rng.uniform(np.log(min(self.lambdas)), np.log(max(self.lambdas)), self.batch_size)
        tasks = stack([tables[i] for i in rng.integers(len(tables), size=self.batch_size)])
        return tasks._replace(
            weight=np.exp(logs, dtype=np.float32), noise_seed=new_seeds(rng, self.batch_size)
        )


@compiled(0)
def _describe_first(learner: Sgd, known: Knowledge, erased: Rows) -> Description:
    return describe(learner, jax.tree.map(lambda part: part[0], known), erased)
