"""Tasks whose W_l are draws of the exact posterior."""

from dataclasses import dataclass

import jax
import numpy as np

from avu.learners.nuts import run_chains
from avu.tasks.sampler import FittedTable, Sampler
from avu.values.precision import Array

_WARM_UP, _KEPT = 60, 192


@dataclass(frozen=True)
class ExactSampler(Sampler):
    """Each table gets one short chain of NUTS, and each task a few of its draws."""

    def table(self, rng: np.random.Generator) -> FittedTable:
        table = super().table(rng)
        keys = jax.random.split(jax.random.key(rng.integers(2**31)), 1)
        prior = table.statistic.prior
        draws, _ = run_chains(
            self.model, _WARM_UP, _KEPT, prior, table.rows, table.posterior, keys, 0.8
        )
        return table._replace(draws=np.asarray(draws[0]))

    def draws(self, rng: np.random.Generator, table: FittedTable) -> Array:
        return rng.choice(table.draws, self.n_draws, replace=self.n_draws > _KEPT)
