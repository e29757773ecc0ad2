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
from avu.models.neural import NeuralClassifier
from avu.research.neural.trials import Member, TrialSetup, new_seeds
from avu.research.training.tasks import stack
from avu.unlearners.invariants import Parameters, clipped
from avu.unlearners.scrubs.descent import AmortizedScrub, DescentStart, descend, descent_start
from avu.unlearners.scrubs.scrub import ScrubInputs

# Chosen by hand: the most rows that a task's loss reads of each sort, and the smallest request as
# a share of the evaluated size.
_WATCHED, _SWAPPED, _SMALLEST = 1024, 128, 0.15
# Chosen by hand: a squared gap in a margin that is too small to be worth lowering, and the largest
# gradient that one task may have. Then the extra weight of a shift that all erased rows share, and
# a shift in margin that retraining's own spread would hide.
_SMALL_GAP, _MAX_GRADIENT, _SHARED, _HIDDEN = 3e-3, 5.0, 4.0, 0.3
# Chosen by hand: the weight of the erased rows' mismatch, beside that of the others.
_ERASED = 0.4


class ScrubTask(NamedTuple):
    """Two tables with the same retained rows and seed, so one retrain is the answer to both.

    Attributes:
        starts: What a descent reads, with a first axis for the two tables.
        rows: The rows that each method descends on, by its name.
        retrained: The answer. Only the loss reads it and the next two.
        watched: Rows of the table and from outside it, on which predictions are compared.
        swapped: Erased rows that only one table had. The weight is 1 for the first, and else -1.
        lambda_: The weight of forgetting in the Lagrangian.
        seed: For the descent.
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
        methods: Those that are trained.
        kinds: The kinds of request.
        lambdas: A task's lambda is log-uniform between the least of these and the greatest.
    """

    setup: TrialSetup
    pool: Rows
    n_rows: int
    methods: Sequence[AmortizedScrub]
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
        count = len(index) // (rng.choice([2, 8]) if kind == "class" else 2)
        swapped, seeds = rng.permutation(index)[: 2 * count], new_seeds(rng, 1)
        (first, sources), (second, _) = (
            _start(
                self.model,
                self.methods,
                setup.trial(rows.without(gone), np.setdiff1d(index, gone), seeds).member(0),
            )
            for gone in (swapped[1::2], swapped[::2])
        )
        watched = self.pool.take(rng.permutation(len(self.pool.y))[:_WATCHED])
        signs = np.resize(np.array([1, -1], np.float32), _SWAPPED)
        pairs = rows.take(np.resize(swapped, _SWAPPED))._replace(weight=signs)
        pairs = pairs.without(slice(len(swapped), None))
        retrained = setup.ensemble(rows.without(index), seeds)[0]
        return ScrubTask(stack([first, second]), sources, retrained, watched, pairs)

    def batches(self, rng: np.random.Generator, tables: Sequence[Any], count: int) -> Iterable[Any]:
        """Yields one batch at a time, since each holds several copies of a network's weights."""
        size, low, high = self.batch_size, np.log(min(self.lambdas)), np.log(max(self.lambdas))
        for _ in range(count):
            lambdas = np.exp(rng.uniform(low, high, size), dtype=np.float32)
            tasks = stack([tables[i] for i in rng.integers(len(tables), size=size)])
            yield tasks._replace(lambda_=lambdas, seed=new_seeds(rng, size))


@compiled(0)
def _start(
    model: NeuralClassifier, methods: Sequence[AmortizedScrub], member: Member
) -> tuple[DescentStart, dict[str, Rows]]:
    """What the methods would descend from, and what each would descend on."""
    inputs = ScrubInputs.of(model, member.state, member.request)
    inputs = inputs._replace(others=(member.retained, member.unseen))
    rows = {each.name: each.replace(seed=member.seed).rows(model, inputs) for each in methods}
    return descent_start(model, inputs), rows


@dataclass(frozen=True)
class Lagrangian:
    """The training loss, after the forgetting Lagrangian of a mechanism U.

        (12)    FL(U, lambda) = E_U Lhat(W | D_r) + lambda KL(E_{W_l} U || Ptilde_r).

    Between weights that KL is mostly about directions that no row sees, so (12) itself sets only
    the noise that lambda adds. The steps are trained on the same two aims, measured on the rows'
    margins: `mismatch` and `exposure`.

    Attributes:
        methods: Those that are trained, without their parameters.
        caution: As for `exposure`.

    References:
        Jose and Simeone (2021), A unified PAC-Bayesian framework for machine unlearning via
        information risk minimization.
    """

    methods: tuple[AmortizedScrub, ...]
    caution: float

    @compiled(0, 1)
    def gradient(
        self, model: NeuralClassifier, parameters: Parameters, tasks: ScrubTask
    ) -> tuple[Parameters, ScrubScores]:
        """Gives the sum of the tasks' clipped gradients, and their scores over both methods."""

        def add(total: Parameters, task: ScrubTask) -> tuple[Parameters, ScrubScores]:
            total, scores = dict(total), []
            for method in self.methods:
                given = parameters[method.name], model, method, task
                gradient, score = jax.grad(self._loss, has_aux=True)(*given)
                flat, unravel = ravel_pytree(gradient)
                gradient = unravel(jnp.asarray(clipped(flat, _MAX_GRADIENT)))
                total[method.name] = jax.tree.map(jnp.add, total[method.name], gradient)
                scores.append(score)
            return total, jax.tree.map(lambda *parts: jnp.stack(parts).mean(), *scores)

        return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, parameters), tasks)

    def _loss(
        self, parameters: Parameters, model: NeuralClassifier, method: Any, task: ScrubTask
    ) -> tuple[Scalar, ScrubScores]:
        method, swapped = method.replace(parameters=parameters, seed=task.seed), task.swapped

        def margins(weights: Vector) -> list[Array]:
            parts = task.watched, swapped
            return [model.margins_of(model.logits(weights, own.x), own.y) for own in parts]

        def run(start: DescentStart) -> tuple[Scalar, Scalar, list[Array]]:
            end = descend(model, method, start, task.rows[method.name])
            covered = jax.lax.stop_gradient(end)._replace(cover=end.cover).noised(task.lambda_)
            kl = covered.information(task.retrained)
            # To second order, noise raises Lhat by half its variance times the curvature.
            of_noise = jnp.log(start.diagonal @ covered.scales**2 / 2 + task.lambda_ * kl)
            return of_noise, kl, margins(end.mean)

        of_noise, kls, found = jax.lax.map(run, task.starts)
        watched, erased = (
            own - goal for own, goal in zip(found, margins(task.retrained), strict=True)
        )
        value = mismatch(watched, task.watched.weight) + _ERASED * mismatch(
            erased, jnp.abs(swapped.weight)
        )
        value += exposure(erased, swapped.weight, self.caution) + 0.1 * of_noise.mean()
        return value, ScrubScores(value, kls.mean())


def mismatch(gaps: Float[Array, "table n"], weight: PerRow) -> Scalar:
    """Gives the logarithm of the mean squared gap between the rows' margins and retraining's."""
    return jnp.log((gaps**2 @ weight).mean() / jnp.maximum(weight.sum(), 1) + _SMALL_GAP)


def exposure(gaps: Float[Array, "table n"], weight: PerRow, caution: float = 1.0) -> Scalar:
    """Measures what a membership attack sees: how far a margin depends on the table having its row.

    Args:
        gaps: The rows' margins less retraining's, after each of two tables is scrubbed.
        weight: 1 for a row of the first table, -1 for one of the second, and 0 for padding.
        caution: More makes smaller shifts count, and count for more.

    Returns:
        A multiple of log(1 + the mean squared shift over that of one which would be hidden).
    """
    shifts, count = (gaps[0] - gaps[1]) * weight, jnp.maximum(jnp.abs(weight).sum(), 1)
    leak = (shifts**2).sum() / count + caution * _SHARED * (shifts.sum() / count) ** 2
    return caution / 2 * jnp.log1p(leak * (caution / _HIDDEN) ** 2)
