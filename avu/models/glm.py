"""The fast path for a likelihood that depends on one linear predictor."""

import abc
from dataclasses import dataclass

import jax.numpy as jnp

from avu.models.base import Model, Moments
from avu.values.precision import Array
from avu.values.rows import Rows


@dataclass(frozen=True)
class GeneralisedLinear(Model):
    """A loss l(y, x.w + offset). Its k-th expected derivative is a scalar times x^k."""

    @abc.abstractmethod
    def link_loss(self, y: Array, predictor: Array) -> Array:
        """l(y, predictor), row by row."""

    @abc.abstractmethod
    def link_derivatives(self, y: Array, mean: Array, variance: Array) -> tuple[Array, ...]:
        """E[l], E[l'], E[l''] and E[l'''] for a predictor that is N(mean, variance)."""

    def losses(self, parameters: Array, rows: Rows) -> Array:
        return self.link_loss(rows.y, rows.x @ parameters + rows.offset)

    def expected_loss(self, mean: Array, covariance: Array, rows: Rows) -> Array:
        return self.weighted(mean, covariance, rows)[0].sum()

    def chunk_moments(self, mean: Array, covariance: Array, rows: Rows) -> Moments:
        value, slope, curvature, _ = self.weighted(mean, covariance, rows)
        return Moments(value.sum(), slope @ rows.x, rows.x.T @ (curvature[:, None] * rows.x))

    def chunk_third(self, mean: Array, covariance: Array, rows: Rows) -> Array:
        scaled = self.weighted(mean, covariance, rows)[3][:, None] * rows.x
        return jnp.tensordot(scaled, rows.x[:, :, None] * rows.x[:, None, :], (0, 0))

    def weighted(self, mean: Array, covariance: Array, rows: Rows) -> Array:
        """`link_derivatives` of each row, times its weight."""
        # A masked row must not overflow: zero times infinity is NaN.
        centre, variance = (
            jnp.where(rows.weight != 0, part, 0.0)
            for part in predictor_moments(mean, covariance, rows)
        )
        return jnp.stack(self.link_derivatives(rows.y, centre, variance)) * rows.weight


def predictor_moments(mean: Array, covariance: Array, rows: Rows) -> tuple[Array, Array]:
    """The mean and variance of x.w + offset for each row."""
    variance = ((rows.x @ covariance) * rows.x).sum(-1)
    return rows.x @ mean + rows.offset, jnp.maximum(variance, 0.0)
