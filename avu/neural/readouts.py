"""What an ensemble of scrubbed networks does. Separately trained weights cannot be compared."""

import jax
import jax.numpy as jnp
import numpy as np

from avu.neural.classifier import Classifier
from avu.neural.lagrangian import information
from avu.neural.scrubs import Scrubbed
from avu.neural.sgd import Sgd
from avu.values.compilation import compiled
from avu.values.precision import Array
from avu.values.rows import Rows

RELEARNING_LIMIT = 20
_RELEARNING_SLACK = 0.05


@compiled(0, 1)
def draws_of(model: Classifier, pairs: int, ensemble: Scrubbed, seed: int) -> Array:
    """Antithetic pairs of draws from each member, shaped (draw, weight)."""

    def of(member: Scrubbed, key: Array) -> Array:
        deviations = jax.vmap(lambda part: member.deviation(model, part))(
            jax.random.split(key, pairs)
        )
        return member.mean + jnp.concatenate([deviations, -deviations])

    keys = jax.random.split(jax.random.key(seed), len(ensemble.mean))
    return jax.vmap(of)(ensemble, keys).swapaxes(0, 1).reshape(-1, model.size)


@compiled(0)
def behaviour(model: Classifier, draws: Array, rows: Rows) -> tuple[Array, Array, Array]:
    """The ensemble's log probabilities, and each draw's mistakes and losses, row by row."""
    logits = jax.lax.map(lambda weights: model.logits(weights, rows.x), draws)
    pooled = jax.nn.logsumexp(jax.nn.log_softmax(logits), 0) - np.log(len(draws))
    wrong = (logits.argmax(-1) != rows.y) | jnp.isnan(logits).any(-1)
    return pooled, wrong, model.losses_of(logits, rows.y)


def predictive_kl(unlearned: Array, retrained: Array) -> Array:
    """For each row, KL(unlearned || retrained) between two ensembles' mean predictions."""
    own, other = np.asarray(unlearned, np.float64), np.asarray(retrained, np.float64)
    with np.errstate(all="ignore"):
        kl = (np.exp(own) * (own - other)).sum(-1)
    return np.where(np.isfinite(kl), kl.clip(0), np.inf)


@compiled(0)
def mean_information(model: Classifier, ensemble: Scrubbed, retrained: Array) -> Array:
    return jax.vmap(lambda *pair: information(model, *pair))(ensemble, retrained).mean()


@compiled(0)
def relearning_epochs(
    learner: Sgd, starts: Array, learned: Array, origins: Array, rows: Rows, erased: Rows
) -> Array:
    """Epochs on all the rows until the erased ones' loss is back within 0.05 of the learned one.

    It is infinite if that takes more than `RELEARNING_LIMIT`.
    """

    def of(member: tuple[Array, Array, Array]) -> Array:
        start, before, origin = member
        goal = learner.model.mean_loss(before, erased) + _RELEARNING_SLACK

        def short(weights: Array) -> Array:
            return ~(learner.model.mean_loss(weights, erased) <= goal)

        def epoch(state: tuple[Array, Array]) -> tuple[Array, Array]:
            key = jax.random.key(state[1])
            return learner.descend(
                state[0], origin, rows, key, 1, learner.learning_rate / 2
            ), state[1] + 1

        weights, count = jax.lax.while_loop(
            lambda state: short(state[0]) & (state[1] < RELEARNING_LIMIT), epoch, (start, 0)
        )
        return jnp.where(short(weights), jnp.inf, count)

    return jax.lax.map(of, (starts, learned, origins))
