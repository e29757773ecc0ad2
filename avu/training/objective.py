"""The training loss: the EUBO, averaged over sampled (D, D_e, W_l)."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from avu.core.arrays import Array
from avu.core.gaussian import Gaussian
from avu.core.rows import Rows
from avu.errors import InputError
from avu.learners.variational import free_energy
from avu.models.model import Model, log_joint
from avu.runtime.compilation import compiled
from avu.training.tasks import Task
from avu.unlearners.amortized import Amortized
from avu.unlearners.draw_map import DrawMap, with_log_determinant
from avu.unlearners.expansion import Request
from avu.unlearners.invariants import Parameters, as_function
from avu.unlearners.state import State, holds_mean
from avu.unlearners.unlearner import Unlearned, Unlearner

# The EUBO of one task.
#
# With the exact posterior for P(W|D), the EUBO of Jose and Simeone (2021), equation (10), is
#
#     E_U log p(D_e|W) + KL(U || P(W|D)) = F(U; D_r) + log p(D),
#
# where F is the free energy. The constant log p(D) is left out. No refit is needed.


class Scores(NamedTuple):
    """For each task: its EUBO less log p(D), and a one-pass estimate of its KL to the refit."""

    eubo: Array
    kl_estimate: Array


def gaussian_eubo(model: Model, task: Task, q: Gaussian) -> tuple[Array, Array]:
    """F(q; D_r), differentiable in q, and half its squared natural gradient.

    The gradient comes from the pass that gives the value, so it vanishes exactly at the
    learner's own fixed point, whatever cubature the model uses.
    """
    fixed = jax.lax.stop_gradient(q)
    prior = jax.tree.map(lambda part: part[-1], task.requests.prior)
    energy = free_energy(model, prior, task.retained, fixed, task.statistic.smoothing)
    by_precision = -0.5 * energy.covariance @ energy.excess @ energy.covariance
    change = energy.gradient @ (q.mean - fixed.mean)
    change += jnp.vdot(by_precision, q.precision - fixed.precision)
    return energy.value + change, 0.5 * energy.squared_gradient_norm


def moved_draws_eubo(model: Model, unlearner: Amortized, task: Task) -> Scores:
    """E[log q_D(W_l) - log det f'(W_l) - log p(f(W_l), D_r)], for the map f of draws.

    That is equation (4), less log p(D_r). The KL estimate takes the moved draws to be Gaussian.
    """

    def move(draw: Array) -> tuple[Array, Array]:
        return (follow_chain(model, unlearner, task, draw).draw,) * 2

    jacobians, moved = jax.vmap(jax.jacfwd(move, has_aux=True))(task.draws)
    prior = jax.tree.map(lambda part: part[-1], task.requests.prior)
    joints = jax.vmap(lambda point: log_joint(model, prior, task.retained, point))(moved)
    eubo = -(joints + jnp.linalg.slogdet(jacobians)[1]).mean() - task.fitted.entropy
    inverse = jnp.linalg.inv(jacobians.mean(0))
    linearised = Gaussian(moved.mean(0), inverse.T @ task.fitted.precision @ inverse)
    kl = gaussian_eubo(model, task, jax.lax.stop_gradient(linearised))[1]
    return Scores(eubo + _control_variate(model, task, moved, jacobians), kl)


def _control_variate(model: Model, task: Task, moved: Array, jacobians: Array) -> Array:
    """v . grad log p(W | D) + div v, for the displacement v = f(W) - W.

    By Stein's identity its mean is zero under the exact posterior, which equation (10) assumes.
    It cancels the draws' first-order noise. Under the Gaussian fit it also cancels what the map
    could gain by bending the draws towards the exact posterior, which is no part of unlearning.
    """
    whole = whole_table(task)
    score = jax.grad(lambda draw: log_joint(model, task.statistic.prior, whole, draw))
    divergence = jnp.trace(jacobians, axis1=1, axis2=2) - moved.shape[1]
    return ((jax.vmap(score)(task.draws) * (moved - task.draws)).sum(1) + divergence).mean()


def whole_table(task: Task) -> Rows:
    erased = jax.tree.map(lambda part: part.reshape(-1, *part.shape[2:]), task.requests.rows)
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), task.retained, erased)


def follow_chain(model: Model, unlearner: Amortized, task: Task, draw: Array) -> Unlearned:
    def link(state: tuple[Array, State], request: Request) -> tuple[tuple[Array, State], Unlearned]:
        result = unlearner.apply(model, *state, request)
        return (result.draw, result.statistic), result

    if len(task.requests.rows.x) == 1:
        return link((draw, task.statistic), jax.tree.map(lambda part: part[0], task.requests))[1]
    results = jax.lax.scan(link, (draw, task.statistic), task.requests)[1]
    return jax.tree.map(lambda part: part[-1], results)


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


_DRAW_KL_FLOOR, _DRAW_GRADIENT_LIMIT = 1e-8, 3.0


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DrawObjective:
    """With w = p(f(W), D_r) det f'(W) / p(W, D) at draws W of the exact posterior,

        EUBO = -mean log w    and    (4) = log mean w - mean log w.

    The first term of (4) is the constant -log p(D_e|D_r). Estimating it from the same draws
    cancels most of their noise. The loss is the logarithm of (4), so that easy tasks count too.
    `gaussian` gives the affine part, and is not trained here.
    """

    gaussian: Unlearner

    @compiled(1)
    def gradient(
        self, model: Model, parameters: Parameters, tasks: Task
    ) -> tuple[Parameters, Scores]:
        return _gradient(model, self.gaussian, parameters, tasks)


class _ClippedMap(DrawMap):
    def network(self) -> Callable[[Array], Array]:
        assert self.parameters is not None
        network = as_function(self.parameters)
        return lambda invariants: clip_backwards(network(invariants), _DRAW_GRADIENT_LIMIT)


def _gradient(
    model: Model, gaussian: Unlearner, parameters: Parameters, tasks: Task
) -> tuple[Parameters, Scores]:
    def scores_of(parameters: Parameters, task: Task) -> Scores:
        old, request = task.statistic, jax.tree.map(lambda part: part[0], task.requests)
        new = gaussian.apply(model, old.mean, old, request).statistic
        move, whole = _ClippedMap(parameters).function(model, old, new, request), whole_table(task)

        def log_weight(draw: Array) -> Array:
            moved, log_det = with_log_determinant(move, draw)
            after = log_joint(model, request.prior, task.retained, moved)
            return after + log_det - log_joint(model, old.prior, whole, draw)

        log_weights = jax.vmap(log_weight)(task.draws)
        centred = log_weights - log_weights.mean()
        return Scores(-log_weights.mean(), jnp.log1p(jnp.expm1(centred).mean()))

    def total(parameters: Parameters) -> tuple[Array, Scores]:
        scores = jax.vmap(scores_of, (None, 0))(parameters, tasks)
        return jnp.log(scores.kl_estimate + _DRAW_KL_FLOOR).sum(), scores

    return jax.grad(total, has_aux=True)(parameters)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Clipped(Amortized):
    """The network, with each task's gradient at its output kept finite and within `limit`."""

    limit: float = field(default=float("inf"), metadata={"static": True})

    def network(self) -> Callable[[Array], Array]:
        network = super().network()
        return lambda invariants: clip_backwards(network(invariants), self.limit)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def clip_backwards(coefficients: Array, limit: float) -> Array:
    return coefficients


def clipped(gradient: Array, limit: float) -> Array:
    """A task that failed teaches nothing. Its scores still show the failure."""
    size = jnp.linalg.norm(gradient)
    return jnp.where(jnp.isfinite(size), gradient / jnp.maximum(1.0, size / limit), 0.0)


clip_backwards.defvjp(
    lambda coefficients, limit: (coefficients, None),
    lambda limit, _, gradient: (clipped(gradient, limit),),
)
