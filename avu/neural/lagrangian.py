"""The forgetting Lagrangian and its bound. Equations are from Jose and Simeone (2021)."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from avu.certificates.certificate import POPULATION, Certificate
from avu.certificates.importance import log_mean_exp
from avu.certificates.pac_bayes import general_bound
from avu.network.mlp import Parameters
from avu.neural.amortized import AmortizedScrub, Description
from avu.neural.classifier import Classifier
from avu.neural.scrubs import Scrubbed
from avu.neural.sgd import Sgd
from avu.values.compilation import compiled
from avu.values.precision import Array
from avu.values.rows import Rows

# Below this excess over retraining, a task's weight stops growing.
_EXCESS_FLOOR = 0.01


class ScrubTask(NamedTuple):
    """Only the loss reads `retained`, and `retrained`, which is from the same seed."""

    description: Description
    origin: Array
    retrained: Array
    retained: Rows
    weight: Array
    noise_seed: Array


class ScrubScores(NamedTuple):
    lagrangian: Array
    information: Array


def information(model: Classifier, scrubbed: Scrubbed, retrained: Array) -> Array:
    """KL(N(scrubbed, S) || N(retrained, S)) = |S^(-1/2) (scrubbed - retrained)|^2 / 2.

    With both from the same seed, its mean over seeds is at least the KL in (12), between the two
    mixtures (Golatkar, Achille and Soatto 2020). It is infinite for a method that adds no noise.
    """
    gap = scrubbed.noise.into(model, scrubbed.mean - retrained)
    return (jnp.where(gap == 0, 0.0, gap / scrubbed.noise.values) ** 2).sum() / 2


@dataclass(frozen=True)
class Lagrangian:
    """(12): FL(U, lambda) = E_U Lhat(W | D_r) + lambda KL(E_{W_l} U || Ptilde_r).

    Ptilde_r is the retrained network under the scrub's own noise. Each task is weighted by the
    inverse of its excess over retraining, so that every lambda and request counts.
    """

    @compiled(0, 1)
    def gradient(
        self, learner: Sgd, parameters: Parameters, tasks: ScrubTask
    ) -> tuple[Parameters, ScrubScores]:
        def loss(parameters: Parameters, task: ScrubTask) -> tuple[Array, ScrubScores]:
            scrubbed = AmortizedScrub(parameters).apply(task.description, task.weight)
            deviation = scrubbed.deviation(learner.model, jax.random.key(task.noise_seed))
            points = scrubbed.mean + deviation, scrubbed.mean - deviation, task.retrained
            up, down, best = (learner.objective(at, task.origin, task.retained) for at in points)
            kl = information(learner.model, scrubbed, task.retrained)
            value = (up + down) / 2 + task.weight * kl
            excess = jax.lax.stop_gradient(jnp.maximum(value - best, 0) + _EXCESS_FLOOR)
            return value / excess, ScrubScores(value, kl)

        def add(total: Parameters, task: ScrubTask) -> tuple[Parameters, ScrubScores]:
            gradient, scores = jax.grad(loss, has_aux=True)(parameters, task)
            return jax.tree.map(jnp.add, total, gradient), scores

        return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, parameters), tasks)


def lagrangian_bound(
    method: str,
    training_loss: float,
    kl: float,
    beta: float,
    gaps: Array,
    n_classes: int,
    confidence: float,
) -> Certificate:
    """(13): E L(W) <= FL(U, 1 / beta) + log(xi_2 / delta) / beta, term by term.

    xi_2 = E exp(beta (L(W) - Lhat(W | D_r))) under Ptilde_r. `gaps` are draws of that difference,
    with test rows for the population. They understate xi_2, so the result is no bound.
    """
    certificate = Certificate(
        "pac_bayes_13",
        method,
        "estimate",
        POPULATION,
        direction="expected log loss on a new row",
        assumptions=("the request is a uniform sample", "xi is finite; sampling underestimates it"),
    )
    xi = log_mean_exp(beta * np.asarray(gaps, np.float64))
    return certificate.at(
        general_bound(kl, xi.value, 1 - confidence, lambda total: training_loss + total / beta),
        vacuous_from=np.log(n_classes),
        training_loss=training_loss,
        information=kl,
        beta=beta,
        log_xi=xi.value,
        log_inverse_delta=-np.log1p(-confidence),
        xi_pareto_k=xi.pareto_k,
    )
