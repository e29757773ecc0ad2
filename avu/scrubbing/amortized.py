"""The amortized scrub and repair, and the forgetting Lagrangian that trains them.

Both are one learnt descent. The scrub runs it on stand-ins that are drawn from T(D), and the
repair on the retained rows themselves.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from avu.certificates.certificate import Certificate
from avu.certificates.exact_posterior import log_mean_exp
from avu.certificates.pac_bayes import general_bound, loss_estimate
from avu.core.arrays import Array, Code, Scalar, Vector
from avu.core.rows import Rows
from avu.models.model import PerDraw
from avu.runtime.compilation import compiled
from avu.scrubbing.classifier import Classifier, Logits, Sgd
from avu.scrubbing.descent import Budget, Descent, Start, descend, start_of
from avu.scrubbing.scrubs import Knowledge, Scrub, Scrubbed, Settings, Spectrum, information
from avu.unlearners.invariants import Parameters, clipped

# Chosen by hand: the weights of the two terms that watch the erased rows, a KL too small to be
# worth lowering, and the largest gradient that one task may have.
_SPREAD, _EXPOSURE, _SMALL_KL, _MAX_GRADIENT = 0.5, 1.0, 1e-4, 5.0


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AmortizedScrub(Scrub):
    parameters: Parameters
    budget: Budget = field(metadata={"static": True})

    name, source, keys = "amortized_scrub", "stand_ins", ("lambda",)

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
    """`sources` has the rows that each descent runs on. Only the loss reads the other fields.

    `watched` are rows of the table and from outside it. `twins` are like the erased rows, and
    were never learnt. `retrained` is from the same seed as W_l.
    """

    start: Start
    sources: Mapping[str, Rows]
    retrained: Vector
    watched: Rows
    twins: Rows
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

    @compiled(0, 1)
    def gradient(
        self, learner: Sgd, parameters: Parameters, tasks: ScrubTask
    ) -> tuple[Parameters, ScrubScores]:
        def add(total: Parameters, task: ScrubTask) -> tuple[Parameters, ScrubScores]:
            total, scores = dict(total), []
            for kind, budget in self.budgets:
                given = parameters[kind.name], learner, budget, task, task.sources[kind.source]
                gradient, score = jax.grad(_loss, has_aux=True)(*given)
                total[kind.name] = jax.tree.map(jnp.add, total[kind.name], _capped(gradient))
                scores.append(score)
            return total, jax.tree.map(lambda *parts: jnp.stack(parts).mean(), *scores)

        return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, parameters), tasks)


def _loss(
    parameters: Parameters, learner: Sgd, budget: Budget, task: ScrubTask, rows: Rows
) -> tuple[Scalar, ScrubScores]:
    model, start = learner.model, task.start._replace(seed=task.noise_seed)
    descent = descend(learner, budget, parameters, start, rows)
    noise = _noised(descent, 0.0).deviation(model, jax.random.key(task.noise_seed))
    points = jnp.stack([descent.mean + noise, descent.mean - noise, task.retrained])
    on_watched, on_erased, on_twins = (
        jnp.stack([model.logits(point, part.x) for point in points])
        for part in (task.watched, start.erased, task.twins)
    )
    gaps = [
        (margins[:2] - margins[2], part.weight)
        for logits, part in ((on_erased, start.erased), (on_twins, task.twins))
        for margins in [model.margins_of(logits, part.y)]
    ]
    value = jnp.log(mismatch(on_watched[:2], on_watched[2]) + _SMALL_KL) + exposure(*gaps)
    # To second order, noise raises Lhat by half its variance times the curvature.
    held = jax.lax.stop_gradient(descent)._replace(cover=descent.cover)
    covered = _noised(held, task.weight)
    curvature = jnp.concatenate([layer.fisher.ravel() for layer in start.layers]) + learner.decay
    kl = information(model, covered, task.retrained)
    value += 0.1 * jnp.log(curvature @ covered.noise.values**2 / 2 + task.weight * kl)
    return value, ScrubScores(value, kl)


def mismatch(draws: Logits, retrained: Logits) -> Scalar:
    """The mean over rows of KL(the draws' mean prediction || the retrained prediction)."""
    pooled = jax.nn.logsumexp(jax.nn.log_softmax(draws), 0) - jnp.log(len(draws))
    return (jnp.exp(pooled) * (pooled - jax.nn.log_softmax(retrained))).sum(-1).mean()


def exposure(erased: tuple[Array, Array], twins: tuple[Array, Array]) -> Scalar:
    """How far the erased rows stand out. Each pair is two draws' margins less retraining's, and
    the rows' weights.

    The first term is the energy score E|X - y| - E|X - X'| / 2 (Gneiting and Raftery 2007), which
    is least when the draws have retraining's spread as well as its mean. The second is what a
    membership attack sees: a shift of the erased rows that rows never learnt do not share.
    """

    def mean(values: Array, weight: Array) -> Scalar:
        return (values @ weight).mean() / jnp.maximum(weight.sum(), 1)

    gaps, weight = erased
    # The draws mirror each other, so they are sqrt(2) times as far apart as independent ones.
    energy = mean(jnp.abs(gaps), weight) - mean(jnp.abs(gaps[0] - gaps[1]), weight) / 8**0.5
    shift = (mean(*erased) - mean(*twins)) / jax.lax.stop_gradient(energy + 0.1)
    return _SPREAD * jnp.log(energy + 0.01) + _EXPOSURE * (jnp.hypot(1, shift) - 1)


def _capped(gradient: Parameters) -> Parameters:
    """A task that failed teaches nothing. Its scores still show the failure."""
    flat, unravel = ravel_pytree(gradient)
    return unravel(clipped(flat, _MAX_GRADIENT))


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
