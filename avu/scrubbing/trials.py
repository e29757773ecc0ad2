"""Requests against trained ensembles, with the retrained ensembles that they should match."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from avu.core.arrays import Positions, Vectors
from avu.core.rows import Rows
from avu.errors import ConvergenceError, InputError
from avu.runtime.compilation import compiled
from avu.scrubbing.amortized import Description, ScrubTask, describe
from avu.scrubbing.classifier import Seeds, Sgd
from avu.scrubbing.scrubs import Knowledge, Scrub, Scrubbed, knowledge_of, stored_sums
from avu.training.tasks import stack

KINDS = ("uniform", "mislabelled", "class")


class Trial(NamedTuple):
    """`known` and `retrained` have a first axis of seeds, which they share."""

    rows: Rows
    request: Positions
    erased: Rows
    known: Knowledge
    retrained: Vectors
    seeds: Seeds

    @property
    def retained(self) -> Rows:
        return self.rows.without(self.request)

    def scrubbed(self, learner: Sgd, method: Scrub, settings: dict[str, float]) -> Scrubbed:
        rows = self.retained if method.reads_retained else self.erased
        values = {name: self.retrained.dtype.type(value) for name, value in settings.items()}
        return method.each_member(learner, self.known, rows, values)


@dataclass(frozen=True)
class Bench:
    learner: Sgd
    statistic: str
    fraction: float

    def request(self, rng: np.random.Generator, rows: Rows, kind: str) -> tuple[Rows, Positions]:
        """The table to train on, which for `mislabelled` has those rows' labels changed."""
        if kind not in KINDS:
            raise InputError(f"unknown kind of request {kind!r}; choose from {', '.join(KINDS)}")
        if kind == "class":
            return rows, np.flatnonzero(rows.y == rng.choice(np.unique(rows.y)))
        n, n_classes = len(rows.y), self.learner.model.n_outputs
        count = int(np.clip(round(self.fraction * n), 1, n - 1))
        index = np.sort(rng.choice(n, count, replace=False))
        if kind == "mislabelled":
            rows = rows._replace(y=rows.y.copy())
            rows.y[index] = (rows.y[index] + rng.integers(1, n_classes, len(index))) % n_classes
        return rows, index

    def trial(self, rows: Rows, index: Positions, seeds: Seeds) -> Trial:
        learner, model = self.learner, self.learner.model
        learned, retrained = (self.ensemble(part, seeds) for part in (rows, rows.without(index)))
        # One padded size serves most requests, so that they share compiled code.
        step = max(32, int(1.5 * len(rows.y) * max(self.fraction, 1 / model.n_outputs)))
        slots = np.resize(index, -(-len(index) // step) * step)
        erased = rows.take(slots).without(slice(len(index), None))
        stored = stored_sums(model, self.statistic, learned, rows)
        known = knowledge_of(model, learned, learner.origins(seeds), stored, erased)
        return Trial(rows, index, erased, known, retrained, seeds)

    def ensemble(self, rows: Rows, seeds: Seeds) -> Vectors:
        weights = np.asarray(self.learner.ensemble(rows, seeds))
        if not np.isfinite(weights).all():
            raise ConvergenceError(
                "SGD diverged; scale the inputs, or lower recipe.sgd.learning_rate"
            )
        return weights


def new_seeds(rng: np.random.Generator, count: int) -> Seeds:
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
    every: int = 1

    @property
    def model(self) -> Sgd:
        return self.bench.learner

    def table(self, rng: np.random.Generator) -> ScrubTask:
        rows = self.pool.take(rng.choice(len(self.pool.y), self.n_rows, replace=False))
        kind = str(rng.choice(self.kinds))
        trial = self.bench.trial(*self.bench.request(rng, rows, kind), new_seeds(rng, 1))
        description = jax.device_get(_describe_first(self.model, trial.known, trial.erased))
        origin = np.asarray(trial.known.origin)[0]
        return ScrubTask(description, origin, trial.retrained[0], trial.retained)

    def batches(
        self, rng: np.random.Generator, tables: Sequence[ScrubTask], count: int
    ) -> Iterable[ScrubTask]:
        """One at a time, since each holds several copies of a network's weights."""
        size, low, high = self.batch_size, np.log(min(self.lambdas)), np.log(max(self.lambdas))
        for _ in range(count):
            lambdas = np.exp(rng.uniform(low, high, size), dtype=np.float32)
            tasks = stack([tables[i] for i in rng.integers(len(tables), size=size)])
            yield tasks._replace(weight=lambdas, noise_seed=new_seeds(rng, size))


@compiled(0)
def _describe_first(learner: Sgd, known: Knowledge, erased: Rows) -> Description:
    return describe(learner, jax.tree.map(lambda part: part[0], known), erased)
