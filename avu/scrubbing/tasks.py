"""Training tasks: random tables from a pool, each with a request, a seed and its retrain."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from avu.core.compilation import compiled
from avu.core.rows import Rows
from avu.research.training.tasks import stack
from avu.scrubbing.amortized import ScrubTask
from avu.scrubbing.classifier import Sgd
from avu.scrubbing.descent import start_of
from avu.scrubbing.per_weight import PerWeightTask, describe
from avu.scrubbing.scrubs import Knowledge
from avu.scrubbing.trials import Bench, new_seeds

# Chosen by hand: the most rows that a task's loss reads of each sort, and the smallest request as
# a share of the evaluated size.
_WATCHED, _SWAPPED, _SMALLEST = 1536, 128, 0.08


@dataclass(frozen=True)
class ScrubSampler:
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

    def table(self, rng: np.random.Generator) -> Any:
        bench, kind = self.bench, str(rng.choice(self.kinds))
        rows = self.pool.take(rng.choice(len(self.pool.y), self.n_rows, replace=False))
        # Half of the requests are smaller, since a few odd rows are the hardest to hide.
        scale = min(1.0, _SMALLEST ** rng.uniform(-1, 1))
        rows, index = bench.request(rng, rows, kind, 2 * scale)
        count = len(index) // (8 if kind == "class" else 2)
        swapped, seeds = rng.permutation(index)[: 2 * count], new_seeds(rng, 1)
        first, second = (
            (rows.without(gone), np.setdiff1d(index, gone), seeds)
            for gone in (swapped[1::2], swapped[::2])
        )
        trial = bench.trial(*first)
        both = trial.known, bench.known(*second)
        starts = stack([jax.device_get(_of_first(start_of, self.model, known)) for known in both])
        sources = {"stand_ins": trial.stand_ins, "retained": trial.retained}
        watched = self.pool.take(rng.permutation(len(self.pool.y))[:_WATCHED])
        signs = np.resize(np.array([1, -1], np.float32), _SWAPPED) * (
            np.arange(_SWAPPED) < len(swapped)
        )
        pairs = rows.take(np.resize(swapped, _SWAPPED))._replace(weight=signs)
        return ScrubTask(starts, sources, trial.retrained[0], watched, pairs)

    def batches(self, rng: np.random.Generator, tables: Sequence[Any], count: int) -> Iterable[Any]:
        """One at a time, since each holds several copies of a network's weights."""
        size, low, high = self.batch_size, np.log(min(self.lambdas)), np.log(max(self.lambdas))
        for _ in range(count):
            lambdas = np.exp(rng.uniform(low, high, size), dtype=np.float32)
            tasks = stack([tables[i] for i in rng.integers(len(tables), size=size)])
            yield tasks._replace(weight=lambdas, noise_seed=new_seeds(rng, size))


class PerWeightSampler(ScrubSampler):
    """The tasks of version 1."""

    def table(self, rng: np.random.Generator) -> PerWeightTask:
        rows = self.pool.take(rng.choice(len(self.pool.y), self.n_rows, replace=False))
        kind = str(rng.choice(self.kinds))
        trial = self.bench.trial(*self.bench.request(rng, rows, kind), new_seeds(rng, 1))
        description = jax.device_get(_of_first(describe, self.model, trial.known))
        origin = np.asarray(trial.known.origin)[0]
        return PerWeightTask(description, origin, trial.retrained[0], trial.retained)


@compiled(0, 1)
def _of_first(function: Callable[[Sgd, Knowledge], Any], learner: Sgd, known: Knowledge) -> Any:
    return function(learner, jax.tree.map(lambda part: part[0], known))
