"""Variational unlearning by the reverse KL."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from avu.models.base import Model
from avu.models.densities import total_losses
from avu.statistics.expansion import Request, expand
from avu.statistics.statistic import Statistic
from avu.unlearners.adjusted import check_options, squared_radius, with_new_prior
from avu.unlearners.base import Unlearner, Update
from avu.values.compilation import compiled
from avu.values.cubature import power_of_two, sobol
from avu.values.gaussian import Gaussian
from avu.values.precision import Array
from avu.values.rows import Rows

_PAIRS = 4096


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ReverseKl(Unlearner):
    """argmax_q E_{q_D}[log q(W) / p_adj(D_e | W)] (Nguyen, Low and Jaillet 2020).

    For a Gaussian q that is the mean and covariance of q_D's draws under those weights.
    `threshold` is their lambda. With a quadratic loss and no threshold it is in closed form.
    """

    threshold: float = field(default=0.0, metadata={"static": True})
    family: str = field(default="full", metadata={"static": True})

    name = "reverse_kl"

    def __post_init__(self) -> None:
        check_options(self.threshold, self.family)

    @property
    def needs(self) -> str:
        return "gaussian"

    def update(self, model: Model, draw: Array, statistic: Statistic, request: Request) -> Update:
        expansion = expand(model, draw, statistic, request)
        if model.quadratic and not self.threshold:
            exact = expansion.gaussian(expansion.newton_step)
            return Update(_in_family(exact.mean, exact.covariance, self.family), expansion.higher)
        fitted, limit = with_new_prior(expansion), squared_radius(self.threshold)
        points, log_weights = weighted_nodes(model, request.rows, fitted, limit)
        log_weights, usable = self.tamed(log_weights)
        return Update(
            _matched(points, log_weights, self.family), expansion.higher, converged=usable
        )

    def tamed(self, log_weights: Array) -> tuple[Array, Array]:
        """The log weights to use, and whether they can be trusted."""
        return log_weights, True


def weighted_nodes(
    model: Model, erased: Rows, fitted: Gaussian, limit: Array
) -> tuple[Array, Array]:
    """Fixed draws of q_D, and -log p_adj(D_e | W) at each."""
    noise = sobol(fitted.mean.size, power_of_two(max(_PAIRS, 4 * fitted.mean.size))).nodes
    points = fitted.draws(noise)
    losses = total_losses.__wrapped__(model, erased, points)
    return points, jnp.where((noise**2).sum(1) < limit, losses, 0.0)


@compiled(0, 1)
def reweighted_gaussian(
    model: Model, family: str, erased: Rows, fitted: Gaussian, limit: Array
) -> Gaussian:
    return _matched(*weighted_nodes(model, erased, fitted, limit), family)


def _matched(points: Array, log_weights: Array, family: str) -> Gaussian:
    weights = jax.nn.softmax(log_weights)
    centred = points - (mean := weights @ points)
    return _in_family(mean, centred.T @ (weights[:, None] * centred), family)


def _in_family(mean: Array, covariance: Array, family: str) -> Gaussian:
    if family == "diagonal":
        covariance = jnp.diag(jnp.diagonal(covariance))
    return Gaussian(mean, jnp.linalg.inv(covariance))
