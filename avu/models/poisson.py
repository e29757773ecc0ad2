"""Poisson regression with an offset."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

from avu.models.glm import GeneralisedLinear
from avu.values.precision import Array
from avu.values.rows import Rows


@dataclass(frozen=True)
class Poisson(GeneralisedLinear):
    """y ~ Poisson(exp(x.w + offset))."""

    name = "poisson"
    target = "count"
    log_concave = True

    def link_loss(self, y: Array, predictor: Array) -> Array:
        return jnp.exp(predictor) - y * predictor + gammaln(y + 1)

    def link_derivatives(self, y: Array, mean: Array, variance: Array) -> tuple[Array, ...]:
        """E exp(t) = exp(mean + variance / 2), the mean of a log-normal."""
        rate = self.mean_response(mean, variance)
        return rate - y * mean + gammaln(y + 1), rate - y, rate, rate

    def response(self, predictor: Array) -> Array:
        return jnp.exp(predictor)

    def mean_response(self, mean: Array, variance: Array) -> Array:
        return jnp.exp(mean + variance / 2)

    def initial_mean(self, rows: Rows) -> Array:
        rate = (rows.weight @ rows.y + 0.5) / (rows.weight @ jnp.exp(rows.offset) + 0.5)
        return super().initial_mean(rows).at[0].set(jnp.log(rate))

    def simulate(self, rng: np.random.Generator, scores: Array) -> tuple[Array, Array]:
        """Rare to large counts, often overdispersed or zero-inflated."""
        n = len(scores)
        offset = rng.normal(size=n) * rng.choice([0, 0.3, 1])
        signal = rng.uniform(0.1, 1.3) * 4 * np.tanh(scores[:, 0] / 4)
        rate = np.exp(rng.uniform(-2, 4) + signal + offset)
        if rng.random() < 0.6:
            shape = np.exp(rng.uniform(-1.2, 3))
            rate *= rng.gamma(shape, 1 / shape, n)
        if rng.random() < 0.2:
            rate *= rng.random(n) > rng.uniform(0, 0.5)
        return rng.poisson(rate).astype(float), offset
