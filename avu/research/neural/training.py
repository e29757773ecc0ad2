"""Trains the amortized scrub and repair: their tasks, and the forgetting Lagrangian."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Float

from avu.core.arrays import Array, Code, PerRow, Scalar, Vector
from avu.core.compilation import compiled
from avu.core.rows import Rows
from avu.models.neural import Logits, NeuralClassifier
from avu.research.neural.trials import Trial, TrialSetup, new_seeds
from avu.research.training.tasks import stack
from avu.unlearners.invariants import Parameters, clipped
from avu.unlearners.scrubs.descent import (
    AmortizedRepair,
    AmortizedScrub,
    DescentBudget,
    DescentStart,
    descend,
    descent_start,
)
from avu.unlearners.scrubs.scrub import ScrubInputs

# Chosen by hand: the most rows that a task's loss reads of each sort, and the smallest request as
# a share of the evaluated size.
_WATCHED, _SWAPPED, _SMALLEST = 1536, 128, 0.08
# Chosen by hand: the weights of the two terms that watch the erased rows, a KL too small to be
# worth lowering, and the largest gradient that one task may have. Then the extra weight of a shift
# that all erased rows share, and a shift in margin that retraining's own spread would hide.
_SPREAD, _EXPOSURE, _SMALL_KL, _MAX_GRADIENT = 0.5, 0.5, 1e-4, 5.0
_SHARED, _HIDDEN = 4.0, 0.3


class ScrubTask(NamedTuple):
    """Two tables with the same retained rows and seed, so one retrain is the answer to both.

    Attributes:
        starts: What a descent reads, with a first axis for the two tables.
        rows: The rows that each method descends on, by its name.
        retrained: The answer. Only the loss reads it and the next two.
        watched: Rows of the table and from outside it, on which predictions are compared.
        swapped: Erased rows that only one table had. The weight is 1 for the first, and else -1.
        lambda_: The weight of forgetting in the Lagrangian.
        seed: For the descent and its noise.
    """

    starts: DescentStart
    rows: Mapping[str, Rows]
    retrained: Vector
    watched: Rows
    swapped: Rows
    lambda_: Scalar | float = 0.0
    seed: Code = 0


class ScrubScores(NamedTuple):
    """A task's loss, and the information that its scrub leaves."""

    lagrangian: Scalar
    information: Scalar


@dataclass(frozen=True)
class ScrubSampler:
    """A `TaskSource` of random tables from a pool, each with a request, a seed and its retrain.

    Attributes:
        setup: How the tables' networks are trained.
        pool, n_rows: Each table has so many of the pool's rows.
        kinds: The kinds of request.
        lambdas: A task's lambda is log-uniform between the least of these and the greatest.
    """

    setup: TrialSetup
    pool: Rows
    n_rows: int
    kinds: Sequence[str]
    lambdas: Sequence[float]
    batch_size: int
    every: int = 1

    @property
    def model(self) -> NeuralClassifier:
        return self.setup.model

    def table(self, rng: np.random.Generator) -> ScrubTask:
        setup, kind = self.setup, str(rng.choice(self.kinds))
        rows = self.pool.take(rng.choice(len(self.pool.y), self.n_rows, replace=False))
        # Half of the requests are smaller, since a few odd rows are the hardest to hide.
        scale = min(1.0, _SMALLEST ** rng.uniform(-1, 1))
        rows, index = setup.request(rng, rows, kind, 2 * scale)
        count = len(index) // (8 if kind == "class" else 2)
        swapped, seeds = rng.permutation(index)[: 2 * count], new_seeds(rng, 1)
        (first, synthetic), (second, _) = (
            _start(self.model, setup.trial(rows.without(gone), np.setdiff1d(index, gone), seeds))
            for gone in (swapped[1::2], swapped[::2])
        )
        retained = rows.without(index)
        sources = {AmortizedScrub.name: synthetic, AmortizedRepair.name: retained}
        watched = self.pool.take(rng.permutation(len(self.pool.y))[:_WATCHED])
        signs = np.resize(np.array([1, -1], np.float32), _SWAPPED)
        pairs = rows.take(np.resize(swapped, _SWAPPED))._replace(weight=signs)
        pairs, retrained = pairs.without(slice(len(swapped), None)), setup.ensemble(retained, seeds)
        return ScrubTask(stack([first, second]), sources, retrained[0], watched, pairs)

    def batches(self, rng: np.random.Generator, tables: Sequence[Any], count: int) -> Iterable[Any]:
        """Yields one batch at a time, since each holds several copies of a network's weights."""
        size, low, high = self.batch_size, np.log(min(self.lambdas)), np.log(max(self.lambdas))
        for _ in range(count):
            lambdas = np.exp(rng.uniform(low, high, size), dtype=np.float32)
            tasks = stack([tables[i] for i in rng.integers(len(tables), size=size)])
            yield tasks._replace(lambda_=lambdas, seed=new_seeds(rng, size))


@compiled(0)
def _start(model: NeuralClassifier, trial: Trial) -> tuple[DescentStart, Rows]:
    """What `AmortizedScrub` would descend from and on, for the trial's first network."""
    member = jax.tree.map(lambda part: part[0], trial.states)
    inputs = ScrubInputs.of(model, *trial.request_for(member))
    return descent_start(model, inputs), inputs.synthetic_rows(trial.seeds[0])


@dataclass(frozen=True)
class Lagrangian:
    """The training loss, after the forgetting Lagrangian of a mechanism U.

        (12)    FL(U, lambda) = E_U Lhat(W | D_r) + lambda KL(E_{W_l} U || Ptilde_r).

    Between weights that KL is mostly about directions that no row sees, so (12) itself sets only
    the noise that lambda adds. The steps are trained on the same two aims, measured on
    predictions: `mismatch` and `exposure`.

    Attributes:
        budgets: Each method's name, with its budget.
        caution: As for `exposure`.

    References:
        Jose and Simeone (2021), A unified PAC-Bayesian framework for machine unlearning via
        information risk minimization.
    """

    budgets: tuple[tuple[str, DescentBudget], ...]
    caution: float

    @compiled(0, 1)
    def gradient(
        self, model: NeuralClassifier, parameters: Parameters, tasks: ScrubTask
    ) -> tuple[Parameters, ScrubScores]:
        """Gives the sum of the tasks' clipped gradients, and their scores over both methods."""

        def add(total: Parameters, task: ScrubTask) -> tuple[Parameters, ScrubScores]:
            total, scores = dict(total), []
            for name, budget in self.budgets:
                given = parameters[name], model, budget, task, task.rows[name]
                gradient, score = jax.grad(self._loss, has_aux=True)(*given)
                flat, unravel = ravel_pytree(gradient)
                gradient = unravel(jnp.asarray(clipped(flat, _MAX_GRADIENT)))
                total[name] = jax.tree.map(jnp.add, total[name], gradient)
                scores.append(score)
            return total, jax.tree.map(lambda *parts: jnp.stack(parts).mean(), *scores)

        return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, parameters), tasks)

    def _loss(
        self,
        parameters: Parameters,
        model: NeuralClassifier,
        budget: DescentBudget,
        task: ScrubTask,
        rows: Rows,
    ) -> tuple[Scalar, ScrubScores]:
        goal, swapped = model.logits(task.retrained, task.watched.x), task.swapped

        def run(start: DescentStart) -> tuple[Scalar, Scalar, Array]:
            end = descend(model, budget, parameters, start._replace(seed=task.seed), rows)
            noise = end.noised(0.0).noise(jax.random.key(task.seed))
            on_watched, on_swapped = (
                jnp.stack([model.logits(end.mean + sign * noise, part.x) for sign in (1, -1)])
                for part in (task.watched, swapped)
            )
            covered = jax.lax.stop_gradient(end)._replace(cover=end.cover).noised(task.lambda_)
            kl = covered.information(task.retrained)
            # To second order, noise raises Lhat by half its variance times the curvature.
            of_noise = jnp.log(start.diagonal @ covered.scales**2 / 2 + task.lambda_ * kl)
            value = jnp.log(mismatch(on_watched, goal) + _SMALL_KL) + 0.1 * of_noise
            return value, kl, model.margins_of(on_swapped, swapped.y)

        values, kls, margins = jax.lax.map(run, task.starts)
        retrained = model.margins_of(model.logits(task.retrained, swapped.x), swapped.y)
        value = values.mean() + exposure(margins - retrained, swapped.weight, self.caution)
        return value, ScrubScores(value, kls.mean())


def mismatch(draws: Logits, retrained: Logits) -> Scalar:
    """Gives the mean over rows of KL(the draws' mean prediction || the retrained prediction)."""
    pooled = jax.nn.logsumexp(jax.nn.log_softmax(draws), 0) - jnp.log(len(draws))
    return (jnp.exp(pooled) * (pooled - jax.nn.log_softmax(retrained))).sum(-1).mean()


def exposure(gaps: Float[Array, "table draw n"], weight: PerRow, caution: float = 1.0) -> Scalar:
    """Measures how far erased rows stand out, in two terms.

    The first is the energy score E|X - y| - E|X - X'| / 2 of the scrubbed margins X against the
    retrained one y. It is least when the draws have retraining's spread as well as its mean. The
    second is what a membership attack sees: how far a margin depends on whether the table had that
    row.

    Args:
        gaps: The rows' margins less retraining's, in two antithetic draws from each of two tables.
        weight: 1 for a row of the first table, -1 for one of the second, and 0 for padding.
        caution: More makes smaller shifts count, and count for more.

    Returns:
        A weighted sum of the two terms' logarithms.

    References:
        Gneiting and Raftery (2007), for the energy score.
    """

    def mean(values: Array) -> Scalar:
        return (values @ jnp.abs(weight)).mean() / jnp.maximum(jnp.abs(weight).sum(), 1)

    # The draws mirror each other, so they are sqrt(2) times as far apart as independent ones.
    energy = mean(jnp.abs(gaps)) - mean(jnp.abs(gaps[:, 0] - gaps[:, 1])) / 8**0.5
    shifts = (gaps[0] - gaps[1]).mean(0) * weight
    leak = mean(shifts**2) + caution * _SHARED * mean(shifts) ** 2
    seen = jnp.log1p(leak * (caution / _HIDDEN) ** 2)
    return _SPREAD * jnp.log(energy + 0.01) + caution * _EXPOSURE * seen
