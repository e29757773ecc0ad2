"""The EUBO of one task.

With the exact posterior for P(W|D), the EUBO of Jose and Simeone (2021), equation (10), is

    E_U log p(D_e|W) + KL(U || P(W|D)) = F(U; D_r) + log p(D),

where F is the free energy. The constant log p(D) is left out. No refit is needed.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from avu.learners.free_energy import free_energy
from avu.models.base import Model
from avu.models.densities import log_joint
from avu.statistics.expansion import Request
from avu.statistics.statistic import Statistic
from avu.tasks.sampler import Task
from avu.unlearners.amortized import Amortized
from avu.unlearners.base import Unlearned
from avu.values.gaussian import Gaussian
from avu.values.precision import Array
from avu.values.rows import Rows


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
    def link(
        state: tuple[Array, Statistic], request: Request
    ) -> tuple[tuple[Array, Statistic], Unlearned]:
        result = unlearner.apply(model, *state, request)
        return (result.draw, result.statistic), result

    if len(task.requests.rows.x) == 1:
        return link((draw, task.statistic), jax.tree.map(lambda part: part[0], task.requests))[1]
    results = jax.lax.scan(link, (draw, task.statistic), task.requests)[1]
    return jax.tree.map(lambda part: part[-1], results)
