"""The mean of a Gaussian: an exact reference."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from avu.models.base import Model
from avu.models.linear import HALF_LOG_TWO_PI
from avu.values.precision import Array
from avu.values.rows import Rows


@dataclass(frozen=True)
class GaussianMean(Model):
    """x ~ Normal(w, noise^2 I). Each row of x is an observation, and y is not read."""

    noise: float = 1.0

    name = "gaussian_mean"
    log_concave = True
    quadratic = True

    def losses(self, parameters: Array, rows: Rows) -> Array:
        squares = ((rows.x - parameters) / self.noise) ** 2
        return (0.5 * squares + np.log(self.noise) + HALF_LOG_TWO_PI).sum(1)

    def expected_loss(self, mean: Array, covariance: Array, rows: Rows) -> Array:
        return rows.weight @ (self.losses(mean, rows) + 0.5 * jnp.trace(covariance) / self.noise**2)

    def simulate(self, rng: np.random.Generator, scores: Array) -> tuple[Array, Array]:
        return np.zeros(len(scores)), np.zeros(len(scores))
