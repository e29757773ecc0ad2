"""The negative ELBO of a Gaussian, and its natural gradient, from one pass over the rows."""

from typing import NamedTuple

import jax.numpy as jnp

from avu.models.base import Model, Moments
from avu.values.gaussian import Gaussian
from avu.values.precision import Array
from avu.values.rows import Rows


class FreeEnergy(NamedTuple):
    """F(q) = E_q[-log p(W, rows)] - H(q) = KL(q || p(W | rows)) - log p(rows).

    By the theorems of Bonnet and Price, dF/dmean is `gradient` and dF/dcovariance is
    `excess` / 2, where `excess` is the expected Hessian less q's precision.
    """

    value: Array
    gradient: Array
    excess: Array
    covariance: Array

    def inner(self, other: "FreeEnergy") -> Array:
        """The Fisher inner product, at this q, of two natural gradients."""
        own, others = self.covariance @ self.excess, self.covariance @ other.excess
        return self.gradient @ self.covariance @ other.gradient + 0.5 * jnp.vdot(own, others.T)

    @property
    def squared_gradient_norm(self) -> Array:
        """g' S g + tr((S E)^2) / 2. Half of it estimates the KL from q to the optimum."""
        return self.inner(self)


def free_energy(
    model: Model,
    prior: Gaussian,
    rows: Rows,
    q: Gaussian,
    smoothing: float = 1.0,
    penalised: bool = True,
) -> FreeEnergy:
    """With `smoothing` 0, derivatives are taken at q's mean and the value is -log p(mean, rows).

    Unless `penalised`, `prior` is the whole prior, whatever the model's own.
    """
    covariance = q.covariance
    data: Moments = model.moments(q.mean, smoothing * covariance, rows)
    if penalised:
        data = model.with_penalty(data, q.mean, smoothing * covariance)
    return energy_of(prior, q, covariance, data, smoothing)


def energy_of(
    prior: Gaussian, q: Gaussian, covariance: Array, data: Moments, smoothing: float = 1.0
) -> FreeEnergy:
    """From the sums that a pass over the rows gives."""
    spread = 0.5 * jnp.vdot(prior.precision, covariance) - q.entropy
    return FreeEnergy(
        data.value - prior.log_density(q.mean) + smoothing * spread,
        data.gradient + prior.precision @ (q.mean - prior.mean),
        data.hessian + prior.precision - q.precision,
        covariance,
    )
