"""The amortized scrub and repair, and the forgetting Lagrangian that trains them.

Both are one learnt descent. The scrub runs it on stand-ins that are drawn from T(D), and the
repair on the retained rows themselves.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Float

from avu.certificates.certificate import Certificate
from avu.certificates.exact_posterior import log_mean_exp
from avu.certificates.pac_bayes import general_bound, loss_estimate
from avu.core.arrays import Array, Code, PerRow, Scalar, Vector
from avu.core.compilation import compiled
from avu.core.rows import Rows
from avu.models.model import PerDraw
from avu.scrubbing.classifier import Logits, Sgd
from avu.scrubbing.descent import Budget, Descent, Start, descend, start_of
from avu.scrubbing.scrubs import Knowledge, Scrub, Scrubbed, Settings, Source, Spectrum, information
from avu.unlearners.invariants import Parameters, clipped

# Chosen by hand: the weights of the two terms that watch the erased rows, a KL too small to be
# worth lowering, and the largest gradient that one task may have. Then the extra weight of a shift
# that all erased rows share, and a shift in margin that retraining's own spread would hide.
_SPREAD, _EXPOSURE, _SMALL_KL, _MAX_GRADIENT = 0.5, 0.5, 1e-4, 5.0
_SHARED, _HIDDEN = 4.0, 0.3


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AmortizedScrub(Scrub):
    parameters: Parameters
    budget: Budget = field(metadata={"static": True})

    name = "amortized_scrub"
    source: ClassVar[Source] = "stand_ins"
    keys: ClassVar[tuple[str, ...]] = ("lambda",)

    def scrub(self, learner: Sgd, known: Knowledge, rows: Rows, settings: Settings) -> Scrubbed:
        descent = descend(learner, self.budget, self.parameters, start_of(learner, known), rows)
        return _noised(descent, settings.get("lambda", 0.0))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AmortizedRepair(AmortizedScrub):
    name, source, keys = "amortized_repair", "retained", ()
    reads = "W_l, T(D), D_e, retained rows"


def _noised(descent: Descent, weight: Scalar | float) -> Scrubbed:
    """`weight` is the Lagrangian's lambda."""
    noise = jnp.hypot(descent.spread, weight**0.25 * descent.cover)
    return Scrubbed(descent.mean, Spectrum(noise, []), descent.cost)


class ScrubTask(NamedTuple):
    """Two tables with the same retained rows and seed, so `retrained` is the answer to both.

    `starts` has a first axis for the two. `sources` has the rows that each descent runs on. Only
    the loss reads the rest: `watched` are rows of the table and from outside it, and `swapped`
    are erased rows that only one of the two tables had.
    """

    starts: Start
    sources: Mapping[str, Rows]
    retrained: Vector
    watched: Rows
    swapped: Rows
    weight: Scalar | float = 0.0
    noise_seed: Code = 0


class ScrubScores(NamedTuple):
    lagrangian: Scalar
    information: Scalar


@dataclass(frozen=True)
class Lagrangian:
    """(12): FL(U, lambda) = E_U Lhat(W | D_r) + lambda KL(E_{W_l} U || Ptilde_r).

    (Jose and Simeone 2021.) Between weights that KL is mostly about directions that no row
    sees, so (12) itself sets only the noise that lambda adds. The steps are trained on the same
    two aims, measured on predictions: `mismatch` and `exposure`.
    """

    budgets: tuple[tuple[type[AmortizedScrub], Budget], ...]
    caution: float

    @compiled(0, 1)
    def gradient(
        self, learner: Sgd, parameters: Parameters, tasks: ScrubTask
    ) -> tuple[Parameters, ScrubScores]:
        def add(total: Parameters, task: ScrubTask) -> tuple[Parameters, ScrubScores]:
            total, scores = dict(total), []
            for kind, budget in self.budgets:
                given = parameters[kind.name], learner, budget, task, task.sources[kind.source]
                gradient, score = jax.grad(_loss, has_aux=True)(*given, self.caution)
                total[kind.name] = jax.tree.map(jnp.add, total[kind.name], _capped(gradient))
                scores.append(score)
            return total, jax.tree.map(lambda *parts: jnp.stack(parts).mean(), *scores)

        return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, parameters), tasks)


def _loss(
    parameters: Parameters,
    learner: Sgd,
    budget: Budget,
    task: ScrubTask,
    rows: Rows,
    caution: float,
) -> tuple[Scalar, ScrubScores]:
    model, swapped = learner.model, task.swapped
    goal = model.logits(task.retrained, task.watched.x)

    def run(start: Start) -> tuple[Scalar, Scalar, Array]:
        descent = descend(learner, budget, parameters, start._replace(seed=task.noise_seed), rows)
        noise = _noised(descent, 0.0).deviation(model, jax.random.key(task.noise_seed))
        on_watched, on_swapped = (
            jnp.stack([model.logits(descent.mean + sign * noise, part.x) for sign in (1, -1)])
            for part in (task.watched, swapped)
        )
        # To second order, noise raises Lhat by half its variance times the curvature.
        covered = _noised(jax.lax.stop_gradient(descent)._replace(cover=descent.cover), task.weight)
        curvature = (
            jnp.concatenate([layer.fisher.ravel() for layer in start.layers]) + learner.decay
        )
        kl = information(model, covered, task.retrained)
        of_noise = jnp.log(curvature @ covered.noise.values**2 / 2 + task.weight * kl)
        value = jnp.log(mismatch(on_watched, goal) + _SMALL_KL) + 0.1 * of_noise
        return value, kl, model.margins_of(on_swapped, swapped.y)

    values, kls, margins = jax.lax.map(run, task.starts)
    retrained = model.margins_of(model.logits(task.retrained, swapped.x), swapped.y)
    value = values.mean() + exposure(margins - retrained, swapped.weight, caution)
    return value, ScrubScores(value, kls.mean())


def mismatch(draws: Logits, retrained: Logits) -> Scalar:
    """The mean over rows of KL(the draws' mean prediction || the retrained prediction)."""
    pooled = jax.nn.logsumexp(jax.nn.log_softmax(draws), 0) - jnp.log(len(draws))
    return (jnp.exp(pooled) * (pooled - jax.nn.log_softmax(retrained))).sum(-1).mean()


def exposure(gaps: Float[Array, "table draw n"], weight: PerRow, caution: float = 1.0) -> Scalar:
    """How far erased rows stand out. `gaps` are their margins less retraining's, in two mirrored
    draws from each of two tables. `weight` is 1 for a row of the first table, -1 for the second's.

    The first term is the energy score E|X - y| - E|X - X'| / 2 (Gneiting and Raftery 2007), which
    is least when the draws have retraining's spread as well as its mean. The second is what a
    membership attack sees: how far a row's margin depends on whether its table had it.
    `caution` makes smaller shifts count, and count for more.
    """

    def mean(values: Array) -> Scalar:
        return (values @ jnp.abs(weight)).mean() / jnp.maximum(jnp.abs(weight).sum(), 1)

    # The draws mirror each other, so they are sqrt(2) times as far apart as independent ones.
    energy = mean(jnp.abs(gaps)) - mean(jnp.abs(gaps[:, 0] - gaps[:, 1])) / 8**0.5
    shifts = (gaps[0] - gaps[1]).mean(0) * weight
    leak = mean(shifts**2) + caution * _SHARED * mean(shifts) ** 2
    seen = jnp.log1p(leak * (caution / _HIDDEN) ** 2)
    return _SPREAD * jnp.log(energy + 0.01) + caution * _EXPOSURE * seen


def _capped(gradient: Parameters) -> Parameters:
    """A task that failed teaches nothing. Its scores still show the failure."""
    flat, unravel = ravel_pytree(gradient)
    return unravel(jnp.asarray(clipped(flat, _MAX_GRADIENT)))


def lagrangian_bound(
    method: str, loss: float, kl: float, beta: float, gaps: PerDraw, classes: int, confidence: float
) -> Certificate:
    """(13): E L(W) <= FL(U, 1 / beta) + log(xi_2 / delta) / beta, term by term.

    xi_2 = E exp(beta (L(W) - Lhat(W | D_r))) under Ptilde_r. `gaps` are draws of that difference,
    with test rows for the population. They understate xi_2. `loss` is on the retained rows.
    """
    xi = log_mean_exp(beta * np.asarray(gaps, np.float64))
    return loss_estimate("pac_bayes_13", method).at(
        general_bound(kl, xi.value, 1 - confidence, lambda total: loss + total / beta),
        vacuous_from=np.log(classes),
        training_loss=loss,
        information=kl,
        beta=beta,
        log_xi=xi.value,
        log_inverse_delta=-np.log1p(-confidence),
        xi_pareto_k=xi.pareto_k,
    )
