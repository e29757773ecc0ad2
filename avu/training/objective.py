"""The training loss: the EUBO, averaged over sampled (D, D_e, W_l).

With the exact posterior for P(W|D), the EUBO of Jose and Simeone (2021), equation (10), is

    E_U log p(D_e|W) + KL(U || P(W|D)) = F(U; D_r) + log p(D),

where F is the free energy. The constant log p(D) is left out. No refit is needed.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from avu.errors import InputError
from avu.learners.free_energy import free_energy
from avu.models.base import Model
from avu.network.mlp import Parameters
from avu.statistics.expansion import Request, expand
from avu.statistics.statistic import Statistic, holds_mean
from avu.tasks.sampler import Task
from avu.unlearners.amortized import Amortized
from avu.unlearners.base import Unlearned
from avu.values.compilation import compiled
from avu.values.gaussian import Gaussian
from avu.values.precision import Array

OBJECTIVES = ("plain", "weighted", "marginal")
# The network also learns this quantile of its own error.
ERROR_QUANTILE = 0.9
_KL_FLOOR = 1e-11


class Scores(NamedTuple):
    """For each task: its EUBO less log p(D), and a one-pass estimate of its KL to the refit."""

    eubo: Array
    kl_estimate: Array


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

        def total(parameters: Parameters) -> tuple[Array, Scores]:
            unlearner = _Training(
                parameters, self.rung, self.name == "marginal", self.name != "plain"
            )
            losses, scores = jax.vmap(functools.partial(self.loss, model, unlearner))(tasks)
            return losses.sum(), scores

        return jax.grad(total, has_aux=True)(parameters)

    def loss(self, model: Model, unlearner: Amortized, task: Task) -> tuple[Array, Scores]:
        if self.name == "marginal" and not holds_mean(self.rung):
            return _marginal_loss(model, unlearner, task)
        # With a mean in T(D), the moved draws are Gaussian, and (4) and (5) are the same number.
        losses, scores = jax.vmap(
            lambda draw: self._conditional_loss(model, unlearner, task, draw)
        )(task.draws)
        return losses.mean(), jax.tree.map(jnp.mean, scores)

    def _conditional_loss(
        self, model: Model, unlearner: Amortized, task: Task, draw: Array
    ) -> tuple[Array, Scores]:
        result = _follow_chain(model, unlearner, task, draw)
        eubo, kl = gaussian_eubo(model, task, result.posterior)
        scores = Scores(eubo, kl)
        if self.name == "plain":
            weight = 1.0
        else:
            weight = 1 / (
                kl + 0.15 * jnp.exp(jax.lax.stop_gradient(result.log_kl_estimate)) + _KL_FLOOR
            )
        if len(task.requests.rows.x) > 1:
            return weight * eubo, scores
        miss = jnp.log(kl + 0.01 * _KL_FLOOR) - jnp.logaddexp(
            result.log_kl_estimate, jnp.log(0.02 * _KL_FLOOR)
        )
        return weight * eubo + 0.15 * jnp.maximum(
            ERROR_QUANTILE * miss, (ERROR_QUANTILE - 1) * miss
        ), scores


def gaussian_eubo(model: Model, task: Task, q: Gaussian) -> tuple[Array, Array]:
    """F(q; D_r), differentiable in q, and half its squared natural gradient.

    The gradient comes from the pass that gives the value, so it vanishes exactly at the
    learner's own fixed point, whatever cubature the model uses.
    """
    fixed = jax.lax.stop_gradient(q)
    prior = jax.tree.map(lambda part: part[-1], task.requests.prior)
    energy = free_energy(model, prior, task.retained, fixed, task.statistic.smoothing)
    by_precision = -0.5 * energy.covariance @ energy.excess @ energy.covariance
    change = energy.gradient @ (q.mean - fixed.mean) + jnp.vdot(
        by_precision, q.precision - fixed.precision
    )
    return energy.value + change, 0.5 * energy.squared_gradient_norm


def _marginal_loss(model: Model, unlearner: Amortized, task: Task) -> tuple[Array, Scores]:
    """E[-log p(f(W_l), D_r) - log det f'(W_l)]: the moved draws' EUBO, less the entropy of W_l."""
    first, last = (jax.tree.map(lambda part, i=i: part[i], task.requests) for i in (0, -1))

    def eubo_of(draw: Array) -> tuple[Array, Array]:
        def move(point: Array) -> tuple[Array, Array]:
            return (_follow_chain(model, unlearner, task, point).draw,) * 2

        jacobian, moved = jax.jacfwd(move, has_aux=True)(draw)
        losses = jnp.where(task.retained.weight > 0, model.losses(moved, task.retained), 0.0)
        energy = task.retained.weight @ losses - last.prior.log_density(moved)
        expansion = expand(model, draw, task.statistic, first)
        return energy - jnp.linalg.slogdet(jacobian)[1], 0.25 * (expansion.widening**2).sum()

    eubo, overdispersion = jax.tree.map(jnp.mean, jax.vmap(eubo_of)(task.draws))
    # A Newton step's error is about this overdispersion. The noise of one draw is about its root.
    return eubo / jnp.sqrt(overdispersion + 1e-6), Scores(eubo, overdispersion)


def _follow_chain(model: Model, unlearner: Amortized, task: Task, draw: Array) -> Unlearned:
    def link(
        state: tuple[Array, Statistic], request: Request
    ) -> tuple[tuple[Array, Statistic], Unlearned]:
        result = unlearner.apply(model, *state, request)
        return (result.draw, result.statistic), result

    if len(task.requests.rows.x) == 1:
        return link((draw, task.statistic), jax.tree.map(lambda part: part[0], task.requests))[1]
    results = jax.lax.scan(link, (draw, task.statistic), task.requests)[1]
    return jax.tree.map(lambda part: part[-1], results)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Training(Amortized):
    """The network, with each task's gradient kept finite and, if `clips`, bounded."""

    clips: bool = field(default=True, metadata={"static": True})

    def network(self) -> Callable[[Array], Array]:
        network, limit = super().network(), 10.0 if self.clips else jnp.inf
        return lambda invariants: _bounded_gradient(network(invariants), limit)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _bounded_gradient(coefficients: Array, limit: float) -> Array:
    return coefficients


def _bound(limit: float, _: None, gradient: Array) -> tuple[Array]:
    size = jnp.linalg.norm(gradient)
    return (jnp.where(jnp.isfinite(size), gradient / jnp.maximum(1.0, size / limit), 0.0),)


_bounded_gradient.defvjp(lambda coefficients, limit: (coefficients, None), _bound)
