"""What an ensemble of scrubbed networks does, and a PAC-Bayes bound on its error rate."""

import jax
import jax.numpy as jnp
import numpy as np

from avu.certificates.certificate import POPULATION, Certificate
from avu.certificates.risk import kl_inverse, maurer_bound
from avu.core.arrays import Array
from avu.core.rows import Rows
from avu.runtime.compilation import compiled
from avu.scrubbing.amortized import information
from avu.scrubbing.classifier import Classifier, Sgd
from avu.scrubbing.scrubs import Scrubbed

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


# Fixed before any row is seen. Choosing among G of them costs log G.
_SCALES = tuple(np.geomspace(0.005, 0.32, 13))
_ROWS_PER_DRAW, _PILOT_DRAWS, _DRAWS = 32, 100, 6000


def risk_certificate(
    name: str,
    method: str,
    model: Classifier,
    weights: Array,
    centre: Array,
    scored: Rows,
    test: Rows,
    confidence: float,
    rng: np.random.Generator,
) -> Certificate:
    """Maurer's bound for N(weights, s^2 I), with the prior N(centre, s^2 I).

    `centre` must not have seen the `scored` rows. Each draw is scored on a few random rows. Those
    means are independent and in [0, 1], so a fifth of delta bounds the error on all the rows.
    """
    n, delta = len(scored.y), 1 - confidence
    distance = float(((np.float64(weights) - centre) ** 2).sum())

    def error(rows: Rows, scale: float, count: int) -> float:
        return float(
            _sampled_error(model, weights, rows, np.float32(scale), count, rng.integers(2**31))
        )

    def kl(scale: float) -> float:
        return distance / (2 * scale**2) + np.log(len(_SCALES))

    scale = min(
        _SCALES, key=lambda s: maurer_bound(error(scored, s, _PILOT_DRAWS), kl(s), n, delta)
    )
    sampled = error(scored, scale, _DRAWS)
    upper = kl_inverse(sampled, np.log(2 / (0.2 * delta)) / _DRAWS)
    certificate = Certificate(
        name,
        method,
        "bound",
        POPULATION,
        "error rate of the unlearned weights plus Gaussian noise",
        "new rows",
        confidence=confidence,
        assumptions=(
            "rows are independent draws from one population",
            "the erased rows were not chosen by their values",
            "the module and the prior were chosen without the scored rows",
        ),
        measured=error(test, scale, _DRAWS // 6),
    )
    bound = maurer_bound(upper, kl(scale), n, 0.8 * delta)
    return certificate.at(
        bound, 1 - 1 / model.n_outputs, error=sampled, kl=kl(scale), noise=scale, rows=n
    )


@compiled(0)
def _sampled_error(
    model: Classifier, weights: Array, rows: Rows, scale: Array, count: int, seed: int
) -> Array:
    def add(i: Array, total: Array) -> Array:
        first, second = jax.random.split(jax.random.fold_in(jax.random.key(seed), i))
        sample = rows.take(jax.random.randint(first, (_ROWS_PER_DRAW,), 0, len(rows.y)))
        logits = model.logits(
            weights + scale * jax.random.normal(second, weights.shape, weights.dtype), sample.x
        )
        return total + ((logits.argmax(1) != sample.y) | jnp.isnan(logits).any(1)).sum()

    return jax.lax.fori_loop(0, count, add, 0) / (count * _ROWS_PER_DRAW)
