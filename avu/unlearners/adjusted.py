"""The adjusted likelihood of Nguyen, Low and Jaillet (2020).

    p_adj(D_e | W) = p(D_e | W) where q_D(W) > lambda max q_D, and 1 elsewhere.

So nothing is unlearnt in the tails, where the fitted q_D is least like the exact posterior. For a
Gaussian q_D the region is an ellipsoid, of squared radius -2 log lambda.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammainc

from avu.errors import InputError
from avu.learners.direct import check_family
from avu.models.base import Model
from avu.models.densities import total_loss
from avu.statistics.expansion import Expansion
from avu.values.cubature import power_of_two, sobol
from avu.values.gaussian import Gaussian
from avu.values.precision import Array
from avu.values.rows import Rows

_RADIAL_NODES, _RADIAL_REACH = 12, 4.0


def check_options(threshold: float, family: str) -> None:
    check_family(family)
    if not (isinstance(threshold, int | float) and 0 <= threshold <= 1):
        raise InputError(f"the threshold lambda must be from 0 to 1, not {threshold!r}")


def squared_radius(threshold: float) -> float:
    return -2 * math.log(threshold) if threshold else math.inf


def with_new_prior(expansion: Expansion) -> Gaussian:
    """q_D times the refit's prior over the old one."""
    precision = expansion.precision + expansion.erased.hessian
    swap = jnp.linalg.solve(precision, expansion.pull - expansion.erased.gradient)
    return Gaussian(expansion.origin + swap, precision)


def adjusted_loss(
    model: Model, rows: Rows, fitted: Gaussian, limit: Array
) -> Callable[[Array, Array], Array]:
    """(mean, root) -> -E_q log p_adj(D_e | W), where `limit` is the squared radius.

    It is integrated along rays from q's mean, between the points where each meets the ellipsoid.
    Sampling the indicator instead would hide the jump at that edge from the gradient.
    """
    size, factor = fitted.mean.size, jnp.linalg.cholesky(fitted.precision)
    rays = (
        sobol(size, power_of_two(max(64, 4 * size))).nodes
        if size > 1
        else np.array([[1.0], [-1.0]])
    )
    rays = rays / np.linalg.norm(rays, axis=1, keepdims=True)
    places, masses = np.polynomial.legendre.leggauss(_RADIAL_NODES)
    nearest, furthest = max(1e-9, size**0.5 - _RADIAL_REACH), size**0.5 + _RADIAL_REACH

    def along(mean: Array, direction: Array) -> Array:
        start, heading = (mean - fitted.mean) @ factor, direction @ factor
        middle = -(start @ heading) / (heading @ heading)
        room = middle**2 + (limit - start @ start) / (heading @ heading)
        half = jnp.sqrt(jnp.where(room > 0, room, 1.0)) * (room > 0)
        low, high = jnp.clip(middle + jnp.array([-half, half]), nearest, furthest)
        radii = low + (high - low) * (places + 1) / 2
        shares = jax.nn.softmax(np.log(masses) + (size - 1) * jnp.log(radii) - radii**2 / 2)
        losses = jax.vmap(lambda radius: total_loss(model, rows, mean + radius * direction))(radii)
        return (gammainc(size / 2, high**2 / 2) - gammainc(size / 2, low**2 / 2)) * (
            shares @ losses
        )

    return lambda mean, root: jax.vmap(lambda ray: along(mean, root @ ray))(rays).mean()
