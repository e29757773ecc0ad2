"""Batches of (D, D_e, W_l) for training and validation."""

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from avu.errors import ConvergenceError
from avu.learners.base import Learner
from avu.models.base import Model
from avu.statistics.expansion import Request
from avu.statistics.statistic import Statistic, summarise
from avu.tasks.columns import log_uniform
from avu.tasks.requests import Candidates, draw_chain, influence
from avu.tasks.scaling import refit_prior
from avu.tasks.sources import Shape, Source
from avu.values.compilation import compiled
from avu.values.gaussian import Gaussian
from avu.values.precision import Array
from avu.values.rows import Rows
from avu.values.status import Status

_MAX_ATTEMPTS = 20


class Split(enum.IntEnum):
    """Each split has its own random streams, so no task occurs in two of them."""

    TRAINING = 0
    VALIDATION = 1
    EVALUATION = 2
    CALIBRATION = 3

    def rng(self, seed: int, *position: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(self, *position)))


class Task(NamedTuple):
    """Only the loss reads `retained` and `fitted`. `requests` has an entry for each link."""

    statistic: Statistic
    draws: Array
    requests: Request
    retained: Rows
    fitted: Gaussian


class FittedTable(NamedTuple):
    candidates: Candidates
    rows: Rows
    posterior: Gaussian
    statistic: Statistic
    rescales: bool
    draws: Array = None


class _Plan(NamedTuple):
    """A task, as a table's number and the rows that each link erases."""

    table: Array
    index: Array
    weight: Array
    priors: Gaussian
    draws: Array


@dataclass(frozen=True)
class Sampler:
    """Draws tasks of one shape."""

    model: Model
    learner: Learner
    rung: str
    source: Source
    shape: Shape
    kinds: Sequence[str]
    max_fraction: float
    n_draws: int = 1
    restandardized_share: float = 0.5

    @property
    def batch_size(self) -> int:
        return self.shape.batch

    def table(self, rng: np.random.Generator) -> FittedTable:
        """A table and its fit. T(D) describes a converged fit, so other tables are drawn again."""
        for _ in range(_MAX_ATTEMPTS):
            problem = self.source.draw(rng, self.model, self.shape)
            rows = problem.rows.padded(
                self.shape.rows, self.source.n_columns(self.model, self.shape)
            )
            prior = self.model.prior(rows.x.shape[1], problem.prior_scale)
            fit = jax.device_get(self.learner.fit(self.model, prior, rows, problem.start))
            if fit.status == Status.OK:
                break
        else:
            raise ConvergenceError(
                f"the learner failed on {_MAX_ATTEMPTS} training tables in a row"
            )
        statistic = summarise(
            self.rung, self.model, self.learner.smoothing, prior, fit.posterior, rows
        )
        scores = np.asarray(influence(self.model, fit.posterior, rows))[: len(problem.rows.y)]
        candidates = Candidates(self.model, problem.rows, scores)
        return FittedTable(
            candidates, rows, fit.posterior, jax.device_get(statistic), problem.standardised
        )

    def batches(
        self, rng: np.random.Generator, tables: Sequence[FittedTable], count: int
    ) -> Iterable[Task]:
        """The host draws row numbers now. The device builds each batch when it is asked for."""
        size, replace = self.shape.batch, len(tables) < self.shape.batch
        plans = [
            stack([self._plan(rng, tables, i) for i in rng.choice(len(tables), size, replace)])
            for _ in range(count)
        ]
        bank = stack([(table.statistic, table.rows, table.posterior) for table in tables])
        bank, plans = jax.device_put((bank, plans))
        return (_assembled(bank, plan) for plan in plans)

    def _plan(self, rng: np.random.Generator, tables: Sequence[FittedTable], chosen: int) -> _Plan:
        table = tables[chosen]
        n, links = len(table.candidates.influence), self.shape.links
        most = max(1, min(self.shape.erased, int(n * self.max_fraction / links)))
        fewest = 1 if rng.random() < 0.35 else max(1, min(most / 2, 0.04 * n / links))
        size = int(log_uniform(rng, fewest, most + 0.999))
        # Uniform requests are the commonest, and the ones that equation (8) averages over.
        kind = self.kinds[0] if rng.random() < 0.2 else rng.choice(self.kinds)
        kinds = [kind if rng.random() < 0.7 else rng.choice(self.kinds) for _ in range(links)]
        copies = int(log_uniform(rng, 1, table.rows.weight[0] + 0.999))
        rescales = table.rescales and rng.random() < self.restandardized_share
        chain = draw_chain(rng, table.candidates, kinds, [size] * links)
        index, weight = np.zeros((2, links, self.shape.erased), np.int32)
        index[:, :size], weight[:, :size] = chain, copies
        retained, priors = table.rows._replace(weight=table.rows.weight.copy()), []
        for link in chain:
            retained.weight[link] -= copies
            prior = table.statistic.prior
            priors.append(refit_prior(self.model, prior, retained) if rescales else prior)
        return _Plan(chosen, index, weight, stack(priors), self.draws(rng, table))

    def draws(self, rng: np.random.Generator, table: FittedTable) -> Array:
        """Antithetic draws of W_l."""
        posterior = table.posterior
        noise = rng.standard_normal((-(-self.n_draws // 2), posterior.mean.size))
        moves = np.linalg.solve(np.linalg.cholesky(posterior.precision).T, noise.T).T
        return posterior.mean + np.concatenate([moves, -moves])[: self.n_draws]


@compiled()
def _assembled(bank: tuple[Statistic, Rows, Gaussian], plans: _Plan) -> Task:
    def of(plan: _Plan) -> Task:
        statistic, rows, fitted = jax.tree.map(lambda part: part[plan.table], bank)
        weight = plan.weight.astype(rows.weight.dtype)
        erased = Request(rows.take(plan.index)._replace(weight=weight), plan.priors)
        retained = rows._replace(weight=rows.weight.at[plan.index].add(-weight))
        return Task(statistic, plan.draws, erased, retained, fitted)

    return jax.vmap(of)(plans)


def stack(trees: Sequence[Array]) -> Array:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)
