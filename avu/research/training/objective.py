"""The training loss: the EUBO, averaged over sampled (D, D_e, W_l).

With the exact posterior for P(W|D), the EUBO of Jose and Simeone (2021), equation (10), is

    E_U log p(D_e|W) + KL(U || P(W|D)) = F(U; D_r) + log p(D),

where F is the free energy. The constant log p(D) is left out. No refit is needed.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from flax import struct
from jax.flatten_util import ravel_pytree

from avu import functional as F
from avu.certificates.exact_posterior import moved_log_weights
from avu.core.arrays import Matrices, Scalar, Vector, Vectors
from avu.core.compilation import compiled
from avu.core.errors import InputError
from avu.core.gaussian import Gaussian
from avu.core.rows import Rows
from avu.core.user_code import Static
from avu.learners.variational import free_energy
from avu.models.family import Family
from avu.models.model import log_joint, total_loss
from avu.research.training.tasks import Task
from avu.statistics.state import State, holds_mean
from avu.unlearners.amortized import Amortized
from avu.unlearners.draw_map import DrawMap
from avu.unlearners.gaussian import GaussianUnlearner
from avu.unlearners.invariants import Network, Parameters, as_function, clip_backwards, clipped
from avu.unlearners.unlearner import Info, Request

OBJECTIVES = ("plain", "weighted", "marginal")
# On one task's gradient, so that a task on which the series diverges cannot undo the rest.
_GRADIENT_LIMIT = 10.0
# A network that guesses at its own error learns this quantile of it, with this weight in the loss.
ERROR_QUANTILE, _GUESS_WEIGHT = 0.9, 0.15
# A tenth of a fit's own error.
_KL_FLOOR = 1e-11
# Below this KL, the noise of a few draws would outweigh what a task has to teach.
_SAMPLING_FLOOR = 0.01
# A floor and a limit for the map of exact draws, whose loss is a logarithm.
_DRAW_KL_FLOOR, _DRAW_GRADIENT_LIMIT = 1e-8, 3.0


class Scores(NamedTuple):
    """For each task: its EUBO less log p(D), and a one-pass estimate of its KL to the refit."""

    eubo: Scalar
    kl_estimate: Scalar


def gaussian_eubo(model: Family, task: Task, q: Gaussian) -> tuple[Scalar, Scalar]:
    """Computes the EUBO of a Gaussian less log p(D), which is the retained free energy.

        F(q; D_r) = -E_q log p(D_r | W) + KL(q || prior).

    The gradient comes from the pass that gives the value, so it vanishes exactly at the learner's
    own fixed point, whatever cubature the model uses.

    Args:
        model: The likelihood.
        task: Gives the retained rows, and the prior after its last request.
        q: The unlearned posterior.

    Returns:
        F, differentiable in q, and half its squared natural gradient, which estimates the KL to the
        refit.

    References:
        Jose and Simeone (2021), A Unified PAC-Bayesian Framework for Machine Unlearning via
        Information Risk Minimization, equation (10).
    """
    fixed = jax.lax.stop_gradient(q)
    prior = _at_link(task.requests.prior, -1)
    energy = free_energy(model, prior, task.retained, fixed, task.statistic.smoothing)
    by_precision = -0.5 * energy.covariance @ energy.excess @ energy.covariance
    change = energy.gradient @ (q.mean - fixed.mean)
    change += jnp.vdot(by_precision, q.precision - fixed.precision)
    return energy.value + change, 0.5 * energy.squared_gradient_norm


@dataclass(frozen=True)
class TaskResult:
    """One task (D, D_e, W_l) and the network's answer to it: what an objective is given.

    Attributes:
        eubo: Equation (10) less a constant, so the KL to the exact posterior plus another.
        kl_estimate: A one-pass estimate of the KL to the refit. It carries no gradient.
        kl_floor: A KL so small that this task has nothing more to teach. It carries no gradient.
        posterior: The unlearned `Gaussian`.
        before: The `Gaussian` that was fitted to all the rows.
        erased_loss, retained_loss: The functions w -> -log p(those rows | w).
    """

    eubo: Scalar
    kl_estimate: Scalar
    kl_floor: Scalar | float
    posterior: Gaussian
    before: Gaussian
    erased_loss: Callable[[Vector], Scalar]
    retained_loss: Callable[[Vector], Scalar]

    @classmethod
    def of(cls, model: Family, task: Task, q: Gaussian, scores: Scores, floor: Any) -> "TaskResult":
        """Gathers what an objective is given, from a task and the posterior `q` that answers it."""
        rows = _erased_rows(task), task.retained
        losses = (functools.partial(total_loss, model, part) for part in rows)
        return cls(scores.eubo, scores.kl_estimate, floor, q, task.fitted, *losses)


@dataclass(frozen=True)
class Eubo:
    """The built-in objective, which turns one task's EUBO into its loss.

        plain:       EUBO
        weighted:    EUBO / (estimated KL + floor)

    The weights carry no gradient, and keep a few hard tasks from drowning the rest. `marginal` is
    the weighted EUBO of the moved draws, which is equation (4) up to a constant.

    References:
        Jose and Simeone (2021), A Unified PAC-Bayesian Framework for Machine Unlearning via
        Information Risk Minimization, equation (9), which is `plain`.
    """

    name: str = "weighted"

    def __post_init__(self) -> None:
        if self.name not in OBJECTIVES:
            raise InputError(
                f"unknown objective {self.name!r}; choose from {', '.join(OBJECTIVES)}"
            )

    @property
    def moves_draws(self) -> bool:
        """Whether the network is trained as a deterministic map of W_l."""
        return self.name == "marginal"

    @property
    def gradient_limit(self) -> float:
        """The norm to which each task's gradient is clipped."""
        return math.inf if self.name == "plain" else _GRADIENT_LIMIT

    def __call__(self, attempt: TaskResult) -> Scalar:
        if self.name == "plain":
            return attempt.eubo
        return attempt.eubo / (attempt.kl_estimate + attempt.kl_floor)


def moved_draws_attempt(model: Family, unlearner: Amortized, task: Task) -> TaskResult:
    """Scores a network that moves the learned draw W_l by a deterministic map f.

    The marginal KL less log p(D_r) is

        E[log q_D(W_l) - log det f'(W_l) - log p(f(W_l), D_r)].

    Args:
        model: The likelihood.
        unlearner: The network, which gives f.
        task: Its draws of W_l estimate the expectation.

    Returns:
        That estimate as the `eubo`. The `kl_estimate` takes the moved draws to be Gaussian.

    References:
        Jose and Simeone (2021), A Unified PAC-Bayesian Framework for Machine Unlearning via
        Information Risk Minimization, equation (4).
    """

    def move(draw: Vector) -> tuple[Vector, Vector]:
        return (follow_chain(model, unlearner, task, draw)[0].learned,) * 2

    jacobians, moved = jax.vmap(jax.jacfwd(move, has_aux=True))(task.draws)
    prior = _at_link(task.requests.prior, -1)
    joints = jax.vmap(lambda point: log_joint(model, prior, task.retained, point))(moved)
    eubo = -(joints + jnp.linalg.slogdet(jacobians)[1]).mean() - task.fitted.entropy
    inverse = jnp.linalg.inv(jacobians.mean(0))
    linearised = Gaussian(moved.mean(0), inverse.T @ task.fitted.precision @ inverse)
    kl = gaussian_eubo(model, task, jax.lax.stop_gradient(linearised))[1]
    scores = Scores(eubo + _control_variate(model, task, moved, jacobians), kl)
    return TaskResult.of(model, task, linearised, scores, _SAMPLING_FLOOR)


def _control_variate(model: Family, task: Task, moved: Vectors, jacobians: Matrices) -> Scalar:
    """v . grad log p(W | D) + div v, for the displacement v = f(W) - W.

    By Stein's identity its mean is zero under the exact posterior, which equation (10) assumes.
    It cancels the draws' first-order noise. Under the Gaussian fit it also cancels what the map
    could gain by bending the draws towards the exact posterior, which is no part of unlearning.
    """
    whole = whole_table(task)
    score = jax.grad(lambda draw: log_joint(model, task.statistic.prior, whole, draw))
    divergence = jnp.trace(jacobians, axis1=1, axis2=2) - moved.shape[1]
    return ((jax.vmap(score)(task.draws) * (moved - task.draws)).sum(1) + divergence).mean()


def _at_link(chain: Any, link: int) -> Any:
    """Takes one link's entry from a pytree that has one for each link of a chain."""
    return jax.tree.map(lambda part: part[link], chain)


def _erased_rows(task: Task) -> Rows:
    return jax.tree.map(lambda part: part.reshape(-1, *part.shape[2:]), task.requests.rows)


def whole_table(task: Task) -> Rows:
    """Returns a task's table D, as its retained rows followed by its erased ones."""
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), task.retained, _erased_rows(task))


def follow_chain(
    model: Family, method: GaussianUnlearner, task: Task, draw: Vector
) -> tuple[State, Info]:
    """Serves a task's requests in turn from the learned `draw`, and returns the last result."""

    def link(state: State, request: Request) -> tuple[State, Info]:
        return F.unlearn(model, state, request, unlearner=method)

    first = replace(task.statistic, draw=draw)
    if len(task.requests.rows.x) == 1:
        return link(first, _at_link(task.requests, 0))
    last, infos = jax.lax.scan(link, first, task.requests)
    return last, _at_link(infos, -1)


class Loss(struct.PyTreeNode):
    """An objective, summed over a batch of tasks, as a function of a network's parameters.

    An objective maps a `TaskResult` to a number. It may have a `gradient_limit` for each task.
    """

    network: Amortized
    objective: Static[Callable[[TaskResult], Scalar]] = struct.field(pytree_node=False)

    @compiled(1)
    def gradient(
        self, model: Family, parameters: Parameters, tasks: Task
    ) -> tuple[Parameters, Scores]:
        """Differentiates the summed objective, with each task's gradient clipped by itself.

        Args:
            model: The likelihood.
            parameters: The network's.
            tasks: A batch, stacked along the first axis.

        Returns:
            The gradient in the parameters, and each task's scores.
        """
        chex.assert_rank([tasks.draws, tasks.retained.x, tasks.requests.rows.x], [3, 3, 4])
        chex.assert_equal_shape_prefix(jax.tree.leaves(tasks), 1)
        network, of_task = self.network, self._of_gaussians
        limit = getattr(self.objective.value, "gradient_limit", _GRADIENT_LIMIT)
        if network.marginal and not holds_mean(network.needs):
            of_task, limit = self._of_moved_draws, 3 * limit
        elif network.is_structured:
            # Clipping at its few coefficients needs only one backward pass for the whole batch.
            def total(parameters: Parameters) -> tuple[Scalar, Scores]:
                clipping = replace(network, parameters=parameters).clipping(limit)
                losses, scores = jax.vmap(lambda task: of_task(model, clipping, task))(tasks)
                return losses.sum(), scores

            return jax.grad(total, has_aux=True)(parameters)

        def of(task: Task) -> tuple[Parameters, Scores]:
            gradient, scores = jax.grad(
                lambda at: of_task(model, replace(network, parameters=at), task), has_aux=True
            )(parameters)
            flat, restore = ravel_pytree(gradient)
            return restore(jnp.asarray(clipped(flat, limit))), scores

        gradients, scores = jax.vmap(of)(tasks)
        return jax.tree.map(lambda part: part.sum(0), gradients), scores

    def _of_gaussians(self, model: Family, network: Amortized, task: Task) -> tuple[Scalar, Scores]:
        """With a mean in T(D) this covers (4) too, since moved draws are then Gaussian."""

        def of(draw: Vector) -> tuple[Scalar, Scores]:
            info = follow_chain(model, network, task, draw)[1]
            scores = Scores(*gaussian_eubo(model, task, info.posterior))
            floor: Any = _KL_FLOOR
            guessing: Any = 0.0
            if (log_guess := info.log_kl_guess) is not None:
                # The network's own guess keeps a lucky task from getting a huge weight.
                floor += _GUESS_WEIGHT * jnp.exp(jax.lax.stop_gradient(log_guess))
                if len(task.requests.rows.x) == 1:
                    guessing = _GUESS_WEIGHT * _quantile_loss(scores.kl_estimate, log_guess)
            attempt = TaskResult.of(model, task, info.posterior, scores, floor)
            return self._judged(attempt) + guessing, scores

        return jax.tree.map(jnp.mean, jax.vmap(of)(jnp.asarray(task.draws)))

    def _of_moved_draws(
        self, model: Family, network: Amortized, task: Task
    ) -> tuple[Scalar, Scores]:
        attempt = moved_draws_attempt(model, network, task)
        return self._judged(attempt), Scores(attempt.eubo, attempt.kl_estimate)

    def _judged(self, attempt: TaskResult) -> Scalar:
        loss = self.objective.value(attempt)
        if getattr(loss, "shape", None) != ():
            raise InputError("an objective must return one JAX number for a task")
        return loss


def _quantile_loss(kl: Scalar, log_guess: Scalar) -> Scalar:
    """Returns the pinball loss that trains the network's guess at its own error.

    With u = log KL - log guess and tau = `ERROR_QUANTILE`, it is max(tau u, (tau - 1) u).
    """
    miss = jnp.log(kl + 0.01 * _KL_FLOOR) - jnp.logaddexp(log_guess, jnp.log(0.02 * _KL_FLOOR))
    return jnp.maximum(ERROR_QUANTILE * miss, (ERROR_QUANTILE - 1) * miss)


class DrawObjective(struct.PyTreeNode):
    """The training loss for a map f of exact posterior draws.

    With w = p(f(W), D_r) det f'(W) / p(W, D) at draws W of the exact posterior,

        EUBO = -mean log w    and    (4) = log mean w - mean log w.

    The first term of (4) is the constant -log p(D_e|D_r). Estimating it from the same draws cancels
    most of their noise. The loss is the logarithm of (4), so that easy tasks count too.

    Attributes:
        gaussian: The update that gives the map's affine part. It is not trained here.

    References:
        Jose and Simeone (2021), A Unified PAC-Bayesian Framework for Machine Unlearning via
        Information Risk Minimization, equations (4) and (10).
    """

    gaussian: GaussianUnlearner

    @compiled(1)
    def gradient(
        self, model: Family, parameters: Parameters, tasks: Task
    ) -> tuple[Parameters, Scores]:
        """Returns the gradient of the loss summed over a batch, and each task's scores."""

        def total(parameters: Parameters) -> tuple[Scalar, Scores]:
            draw_map = _ClippedMap(parameters)
            scores = jax.vmap(lambda task: self._scores(model, draw_map, task))(tasks)
            return jnp.log(scores.kl_estimate + _DRAW_KL_FLOOR).sum(), scores

        return jax.grad(total, has_aux=True)(parameters)

    def _scores(self, model: Family, draw_map: DrawMap, task: Task) -> Scores:
        old, request = task.statistic, _at_link(task.requests, 0)
        new, _ = follow_chain(model, self.gaussian, task, old.mean)
        sides = [(old.prior, whole_table(task)), (request.prior, task.retained)]
        log_weights = moved_log_weights(model, draw_map, (old, new, request), sides, task.draws)
        centred = log_weights - log_weights.mean()
        return Scores(-log_weights.mean(), jnp.log1p(jnp.expm1(centred).mean()))


class _ClippedMap(DrawMap):
    def network(self) -> Network:
        assert self.parameters is not None
        network = as_function(self.parameters)
        return lambda invariants: clip_backwards(network(invariants), _DRAW_GRADIENT_LIMIT)
