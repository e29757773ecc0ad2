"""The closed-form step that uses third derivatives."""

import jax.numpy as jnp

from avu.statistics.expansion import Expansion
from avu.values.precision import Array


def cubic_step(expansion: Expansion) -> tuple[Array, Array]:
    """The mean u and the log precision M, in the expansion's coordinates.

    To third order, Gaussian VI on the retained rows has u = delta - T[u u' + S - S_old] / 2
    and S^-1 = I + T[u]. One substitution from the Newton step delta, damped, gives

        e = -T[delta delta' + dS - T[delta]] / 2,    u = delta + e / sqrt(1 + |e|^2 / |delta|^2),
        M = T[u] / sqrt(1 + |T[u]|_F^2 / 4).

    A Laplace fit's mean does not depend on its covariance, so there e = -T[delta delta'] / 2.
    """
    delta = expansion.newton_step
    widening = expansion.statistic.smoothing * (expansion.widening - expansion.third_along(delta))
    correction = -0.5 * expansion.third_against(jnp.outer(delta, delta) + widening)
    step = delta + correction / jnp.sqrt(1 + correction @ correction / (delta @ delta + 1e-60))
    change = expansion.third_along(step)
    return step, change / jnp.sqrt(1 + jnp.vdot(change, change) / 4)
