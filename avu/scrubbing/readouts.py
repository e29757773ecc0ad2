"""What an ensemble of scrubbed networks does."""

from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Shaped

from avu.core.arrays import Array, PerRow, Scalar, Vector, Vectors
from avu.core.compilation import compiled
from avu.core.rows import Rows
from avu.scrubbing.classifier import Classifier, Logits, Sgd
from avu.scrubbing.scrubs import Scrubbed, information

# Chosen by hand: the most epochs of relearning, and how near the learned loss it must come.
_RELEARNING_LIMIT, _RELEARNING_SLACK = 20, 0.05
_ByDraw: TypeAlias = Shaped[Array, "draw n"]


@compiled(0, 1)
def draws_of(model: Classifier, pairs: int, ensemble: Scrubbed, seed: int) -> Vectors:
    """Antithetic pairs of draws from each member."""

    def of(member: Scrubbed, key: jax.Array) -> Vectors:
        deviations = jax.vmap(member.deviation, (None, 0))(model, jax.random.split(key, pairs))
        return member.mean + jnp.concatenate([deviations, -deviations])

    keys = jax.random.split(jax.random.key(seed), len(ensemble.mean))
    return jax.vmap(of)(ensemble, keys).swapaxes(0, 1).reshape(-1, model.size)


@compiled(0)
def behaviour(model: Classifier, draws: Vectors, rows: Rows) -> tuple[Logits, _ByDraw, _ByDraw]:
    """The ensemble's log probabilities, and each draw's mistakes and losses, row by row."""
    logits = jax.lax.map(lambda weights: model.logits(weights, rows.x), draws)
    pooled = jax.nn.logsumexp(jax.nn.log_softmax(logits), 0) - np.log(len(draws))
    return pooled, wrong(logits, rows.y), model.losses_of(logits, rows.y)


def predictive_kl(unlearned: Logits, retrained: Logits) -> PerRow:
    """For each row, KL(unlearned || retrained) between two ensembles' mean predictions."""
    own, other = np.asarray(unlearned, np.float64), np.asarray(retrained, np.float64)
    with np.errstate(all="ignore"):
        kl = (np.exp(own) * (own - other)).sum(-1)
    return np.where(np.isfinite(kl), kl.clip(0), np.inf)


@compiled(0)
def mean_information(model: Classifier, ensemble: Scrubbed, retrained: Vectors) -> Scalar:
    return jax.vmap(lambda *pair: information(model, *pair))(ensemble, retrained).mean()


@compiled(0)
def relearning_epochs(
    learner: Sgd, starts: Vectors, learned: Vectors, origins: Vectors, rows: Rows, erased: Rows
) -> Float[Array, " member"]:
    """Epochs on all the rows until the erased ones' loss is back within 0.05 of the learned one.

    It is infinite if that takes more than `_RELEARNING_LIMIT`.
    """

    def of(member: tuple[Vector, Vector, Vector]) -> Scalar:
        start, before, origin = member
        goal = learner.model.mean_loss(before, erased) + _RELEARNING_SLACK

        def short(weights: Vector) -> Bool[Array, ""]:
            return ~(learner.model.mean_loss(weights, erased) <= goal)

        def epoch(state: tuple[Vector, int]) -> tuple[Vector, int]:
            key, rate = jax.random.key(state[1]), learner.learning_rate / 2
            return learner.descend(state[0], origin, rows, key, 1, rate), state[1] + 1

        weights, count = jax.lax.while_loop(
            lambda state: short(state[0]) & (state[1] < _RELEARNING_LIMIT), epoch, (start, 0)
        )
        return jnp.where(short(weights), jnp.inf, count)

    return jax.lax.map(of, (starts, learned, origins))


def wrong(logits: Logits, y: PerRow) -> Bool[Array, "*stack n"]:
    return (logits.argmax(-1) != y) | jnp.isnan(logits).any(-1)
