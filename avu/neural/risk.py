"""A PAC-Bayes bound on the error rate of an unlearned network under weight noise."""

import jax
import jax.numpy as jnp
import numpy as np

from avu.certificates.certificate import POPULATION, Certificate
from avu.certificates.risk import kl_inverse, maurer_bound
from avu.neural.classifier import Classifier
from avu.values.compilation import compiled
from avu.values.precision import Array
from avu.values.rows import Rows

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
