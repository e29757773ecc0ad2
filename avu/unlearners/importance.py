"""The optimal deletion rule, p(W | D) / p(D_e | W), by smoothed importance weights.

The source is *Optimal information deletion and Bayes' theorem*, equations (6) and (14).
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from avu.models.base import Model
from avu.models.densities import total_losses
from avu.statistics.expansion import Request
from avu.unlearners.reverse_kl import ReverseKl
from avu.values.gaussian import Gaussian
from avu.values.pareto import Smoothed, smooth
from avu.values.precision import Array


def deletion_weights(model: Model, prior: Gaussian, request: Request, draws: Array) -> Smoothed:
    """Weights 1 / p(D_e | W) for draws of the posterior. Their mean estimates 1 / p(D_e | D_r)."""
    swap = request.prior.log_density(draws) - prior.log_density(draws)
    return smooth(total_losses(model, request.rows, draws) + swap)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Importance(ReverseKl):
    """The rule on draws of a Gaussian posterior, summarised by its mean and covariance.

    It is exact for a conjugate model, and fails when its weights are not reliable.
    """

    name = "importance"

    def tamed(self, log_weights: Array) -> tuple[Array, Array]:
        # A callback runs outside the float64 block, so only the smoothing's change crosses it.
        shifted = (log_weights - log_weights.max()).astype(jnp.float32)
        shapes = shifted, jnp.array(True)
        change, reliable = jax.pure_callback(_smoothing, shapes, shifted, vmap_method="sequential")
        return log_weights + change, reliable


def _smoothing(log_weights: Array) -> tuple[Array, Array]:
    result = smooth(log_weights)
    return np.float32(result.log_weights - np.asarray(log_weights)), np.bool_(result.reliable)
