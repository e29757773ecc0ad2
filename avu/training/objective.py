"""The training loss: the EUBO, averaged over sampled (D, D_e, W_l)."""

from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from avu.errors import InputError
from avu.models.base import Model
from avu.network.mlp import Parameters
from avu.statistics.statistic import holds_mean
from avu.tasks.sampler import Task
from avu.training.clipping import Clipped, clipped
from avu.training.eubo import Scores, follow_chain, gaussian_eubo, moved_draws_eubo
from avu.unlearners.amortized import Amortized
from avu.values.compilation import compiled
from avu.values.precision import Array

OBJECTIVES = ("plain", "weighted", "marginal")
# The network also learns this quantile of its own error.
ERROR_QUANTILE = 0.9
_KL_FLOOR = 1e-11
_GRADIENT_LIMIT = 10.0
# Below this KL, the noise of a few draws would outweigh what a task has to teach.
_SAMPLING_FLOOR = 0.01


@dataclass(frozen=True)
class Objective:
    """`plain` is equation (9). `weighted` divides each task's EUBO by its estimated KL, so that
    a few hard tasks do not drown the rest. `marginal` is the weighted EUBO of the moved draws,
    which is equation (4) up to a constant.
    """

    name: str
    rung: str

    def __post_init__(self) -> None:
        if self.name not in OBJECTIVES:
            raise InputError(
                f"unknown objective {self.name!r}; choose from {', '.join(OBJECTIVES)}"
            )

    @compiled(0, 1)
    def gradient(
        self, model: Model, parameters: Parameters, tasks: Task
    ) -> tuple[Parameters, Scores]:
        """The gradient of the summed loss of a batch, and each task's scores."""
        chex.assert_rank([tasks.draws, tasks.retained.x, tasks.requests.rows.x], [3, 3, 4])
        chex.assert_equal_shape_prefix([tasks.draws, *tasks.retained, *tasks.requests.rows], 1)
        if self.name == "marginal" and not holds_mean(self.rung):
            return _marginal_gradient(model, Amortized(parameters, self.rung, marginal=True), tasks)

        weighted = self.name != "plain"

        def total(parameters: Parameters) -> tuple[Array, Scores]:
            limit = _GRADIENT_LIMIT if weighted else float("inf")
            unlearner = Clipped(parameters, self.rung, self.name == "marginal", limit)
            losses, scores = jax.vmap(lambda task: _loss(model, unlearner, task, weighted))(tasks)
            return losses.sum(), scores

        return jax.grad(total, has_aux=True)(parameters)


def _loss(model: Model, unlearner: Amortized, task: Task, weighted: bool) -> tuple[Array, Scores]:
    """For Gaussian outputs. With a mean in T(D) that covers (4) too: moved draws are Gaussian."""

    def of(draw: Array) -> tuple[Array, Scores]:
        result = follow_chain(model, unlearner, task, draw)
        eubo, kl = gaussian_eubo(model, task, result.posterior)
        # The network's own guess keeps a lucky task from getting a huge weight.
        guess = jnp.exp(jax.lax.stop_gradient(result.log_kl_estimate))
        loss = eubo * (1 / (kl + 0.15 * guess + _KL_FLOOR) if weighted else 1.0)
        if len(task.requests.rows.x) == 1:
            loss += 0.15 * _quantile_loss(kl, result.log_kl_estimate)
        return loss, Scores(eubo, kl)

    return jax.tree.map(jnp.mean, jax.vmap(of)(task.draws))


def _quantile_loss(kl: Array, log_guess: Array) -> Array:
    """The pinball loss on the log scale. It trains only the network's guess at its error."""
    miss = jnp.log(kl + 0.01 * _KL_FLOOR) - jnp.logaddexp(log_guess, jnp.log(0.02 * _KL_FLOOR))
    return jnp.maximum(ERROR_QUANTILE * miss, (ERROR_QUANTILE - 1) * miss)


def _marginal_gradient(
    model: Model, unlearner: Amortized, tasks: Task
) -> tuple[Parameters, Scores]:
    """A Jacobian cannot pass through `Clipped`, so each task's whole gradient is clipped."""

    def loss(network: Amortized, task: Task) -> tuple[Array, Scores]:
        scores = moved_draws_eubo(model, network, task)
        return scores.eubo / (scores.kl_estimate + _SAMPLING_FLOOR), scores

    def of(task: Task) -> tuple[Parameters, Scores]:
        gradient, scores = jax.grad(loss, has_aux=True)(unlearner, task)
        flat, restore = ravel_pytree(gradient.parameters)
        return restore(clipped(flat, 3 * _GRADIENT_LIMIT)), scores

    gradients, scores = jax.vmap(of)(tasks)
    return jax.tree.map(lambda part: part.sum(0), gradients), scores
