"""Equations (4) and (5) for a method whose output depends on the draw W_l."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from avu.models.base import Model
from avu.statistics.expansion import Request
from avu.statistics.statistic import Statistic
from avu.unlearners.base import Unlearned, Unlearner
from avu.values.compilation import compiled
from avu.values.gaussian import Gaussian, kl_divergence
from avu.values.precision import Array
from avu.values.status import Status


class OverDraws(NamedTuple):
    marginal: Array
    conditional: Array  # one for each draw
    moments: Gaussian  # the marginal's mean and precision


@compiled(1)
def kl_over_draws(
    method: Unlearner,
    model: Model,
    statistic: Statistic,
    requests: list[Request],
    fitted: Gaussian,
    noise: Array,
    reference: Gaussian,
) -> OverDraws:
    """Estimates from draws with matched moments, exact if the method is affine in W_l.

    A deterministic map f has (5) infinite, and (4) = E[log q_D(W_l) - log det f' - log p_r(f)].
    That needs f to be invertible, so a determinant that is not positive counts as a failure.

    Otherwise (4) = E (5) - I(W; W_l). The information is at least that of a Gaussian with the
    same covariances, so the estimate errs upwards.
    """
    draws = fitted.draws(noise)

    def run(draw: Array) -> Unlearned:
        result = method.apply(model, draw, statistic, requests[0])
        for request in requests[1:]:
            result = method.apply(model, result.draw, result.statistic, request)
        return result

    if method.moves_draws(statistic.rung):

        def moved(draw: Array) -> tuple[Array, Array]:
            jacobian, result = jax.jacfwd(lambda at: ((out := run(at)).draw, out), has_aux=True)(
                draw
            )
            sign, log_det = jnp.linalg.slogdet(jacobian)
            return result.draw, jnp.where(
                (sign > 0) & (result.status == Status.OK), log_det, -jnp.inf
            )

        points, log_dets = jax.lax.map(moved, draws, batch_size=4)
        marginal = (fitted.log_density(draws) - log_dets - reference.log_density(points)).mean()
        conditional, covariance = jnp.full(len(draws), jnp.inf), _covariance(points)
    else:
        outputs = jax.lax.map(lambda draw: run(draw).posterior, draws, batch_size=16)
        conditional = jax.vmap(lambda q: kl_divergence(q, reference))(outputs)
        points = outputs.mean
        covariance = _covariance(points) + jax.vmap(lambda q: q.covariance)(outputs).mean(0)
        explained = points.T @ noise / len(noise)
        residual = covariance - explained @ explained.T
        marginal = (
            conditional.mean()
            - (jnp.linalg.slogdet(covariance)[1] - jnp.linalg.slogdet(residual)[1]) / 2
        )
    marginal = jnp.where(jnp.isfinite(marginal), jnp.maximum(marginal, 0.0), jnp.inf)
    return OverDraws(marginal, conditional, Gaussian(points.mean(0), jnp.linalg.inv(covariance)))


def _covariance(points: Array) -> Array:
    return jnp.atleast_2d(jnp.cov(points, rowvar=False, bias=True))
