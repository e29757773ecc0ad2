"""Fits a wide linear head at its mode, and computes the inverse Hessian there.

A head is a ridge, Poisson, logistic or softmax regression on fixed features. The work is done in
NumPy. A softmax with many classes keeps only blocks of its Hessian, and `blocks` fits it.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from avu.core.arrays import Status, Vector
from avu.core.errors import InputError
from avu.core.gaussian import IndependentNormal
from avu.core.rows import Rows, parts_of
from avu.learners import blocks
from avu.learners.lbfgs import Reached, descend
from avu.learners.learner import Fit, Learner
from avu.models.coding import Coding
from avu.models.head_hessian import Symmetric, pair_variances
from avu.models.head_objective import HeadObjective
from avu.models.heads import Coefficients, Penalty, head_of
from avu.statistics.blocks import in_blocks
from avu.statistics.estimate import AccumulatedError
from avu.statistics.inverse import StoredInverse
from avu.statistics.proof import FIT_AIM, Proof
from avu.statistics.state import Prior, State, Statistic
from avu.statistics.traces import ThirdOrderTraces

# All chosen by hand. A descent from the exact Hessian needs no more than `FEW_PASSES`. A rough one
# is taken again after `_PATIENCE` passes, up to `_ROUNDS` times.
FEW_PASSES, _PATIENCE, _ROUNDS = 12, 20, 30
# In nats: how near the mode the exact Hessian is taken, and what is accepted where rounding stalls
# a fit that needs no proof.
_NEAR, _USABLE = 1e-12, 1e-8
# A fit's Hessian is taken again at its last point, if that takes at most so many products.
_CHEAP = 10**9


class Mode(Learner[Coding]):
    """Minimises F, the rows' summed loss plus the prior's penalty, and keeps its inverse Hessian.

    Attributes:
        proved: Whether the state also gets a `Proof`, which takes further passes.
        on_pass: It is called after each pass over the rows.
    """

    proved: bool = False
    on_pass: Callable[[], object] = tuple

    name = "mode"
    on_host = True

    def learn(
        self, model: Coding, prior: Prior, rows: Any, statistic: Statistic, start: Any
    ) -> tuple[State, Fit]:
        objective = replace(objective_of(model, prior, rows), on_pass=self.on_pass)
        first = objective.head.coefficients(prior.mean if start is None else start.mean)
        if not in_blocks(objective.head, first.shape[1]):
            return converged(objective, first, self.proved)
        try:
            with np.errstate(all="ignore"):
                return blocks.converged(objective, first)
        except np.linalg.LinAlgError:
            return _failed(objective)

    def summarize(
        self, model: Coding, prior: Prior, parameters: Vector, rows: Any, statistic: Statistic
    ) -> tuple[State, Fit]:
        objective = objective_of(model, prior, rows)
        head, w = objective.head, objective.head.coefficients(parameters)
        try:
            whole = not in_blocks(head, w.shape[1])
            state = measured(objective, w, False) if whole else blocks.measured(objective, w, 0.0)
            data = objective.at(w)[1] - objective.penalty * w
        except np.linalg.LinAlgError:
            return _failed(objective)
        gradient = head.parameters(data) + prior.precisions * parameters
        fit = Fit(None, Status.OK, 3, gradient @ state.curvature.solve(gradient))
        accumulated = fit.at_optimum().accumulated
        return replace(state, mean=parameters, gradient=gradient, accumulated=accumulated), fit


def penalty_of(model: Coding, prior: Prior) -> Penalty:
    """Returns the prior's precision for each column, which all of a head's predictors share.

    Raises:
        InputError: If the prior is not an `IndependentNormal`.
    """
    if not isinstance(prior, IndependentNormal):
        raise InputError("learner='mode' takes the model's own prior, and no other")
    return np.split(np.asarray(prior.precisions), model.n_outputs)[0]


def objective_of(model: Coding, prior: Prior, rows: Any) -> HeadObjective:
    """Builds the objective F for a model, its prior and its rows.

    Raises:
        InputError: If the model is not a head, or the prior is not an `IndependentNormal`.
    """
    return HeadObjective(head_of(model), penalty_of(model, prior), parts_of(rows))


def converged(objective: HeadObjective, w: Coefficients, proved: bool) -> tuple[State, Fit]:
    """Finds the mode from any start, and computes the stored statistic there.

    Args:
        objective: F. If `proved`, it must have no linear term `tilt`.
        w: The start.
        proved: Whether to measure a `Proof`.

    Returns:
        The state, and how the fit ended. A Hessian that is singular gives a state of NaNs, and the
        status `NOT_FINITE`.
    """
    head, near = objective.head, Reached(w, w, 0, 0, 0)

    def finished_from(point: Coefficients) -> tuple[State, Reached]:
        state = measured(objective, point, proved)
        solve = state.curvature.inverse.times
        return state, descend(objective.at, solve, point, FIT_AIM, FEW_PASSES)

    try:
        with np.errstate(all="ignore"):
            # A quadratic's Hessian is the same everywhere.
            near = near if head.quadratic else minimum(objective, w, _NEAR)
            state, end = finished_from(near.w)
            n_passes = near.n_passes + end.n_passes
            if end.moved and not head.quadratic and state.n_rows * w.size**2 <= _CHEAP:
                # Erasing an outlier magnifies the least difference between the two points.
                state, end = finished_from(end.w)
                n_passes += end.n_passes
    except np.linalg.LinAlgError:
        return _failed(objective)
    rounding = state.proof.rounding(end.w) ** 2 / 2 if state.proof else _USABLE
    status = Status.OK if end.error <= max(FIT_AIM, rounding) else Status.NOT_CONVERGED
    return moved_to(state, end), Fit(None, status, n_passes, 2 * end.error)


def minimum(objective: HeadObjective, start: Coefficients, aim: float) -> Reached:
    """Descends towards the mode by L-BFGS, with a fresh Hessian for each round of passes.

    The first rounds use subsampled Hessians, which cost far less than the exact one.

    Args:
        objective: F.
        start: The first point.
        aim: It stops within so many nats of the mode, or when it stalls or runs out of rounds.

    Returns:
        Where it stopped, with the passes of all the rounds.

    Raises:
        LinAlgError: If a Hessian is not positive definite.
    """
    reached = Reached(start, start, np.inf, 0.0, 0)
    for turn in range(_ROUNDS):
        # Rough ones can miss a direction that few rows have, so the later rounds are Newton's.
        exact = objective.head.quadratic or turn >= _ROUNDS // 5 or not objective.penalty[1:].all()
        inverse = (objective.hessian if exact else objective.rough_hessian)(reached.w).inverse()
        more = descend(objective.at, inverse.times, reached.w, aim, _PATIENCE)
        stalled = exact and more.error < 1e-6 and more.error > reached.error / 2
        reached = more._replace(n_passes=reached.n_passes + more.n_passes)
        if stalled or not reached.error > aim:
            break
    return reached


def measured(objective: HeadObjective, w: Coefficients, proved: bool) -> State:
    """Computes a head's state at a point: its inverse Hessian and its third-order sums.

    Args:
        objective: F, with its rows.
        w: The point.
        proved: Whether to measure a `Proof` too.

    Returns:
        The state. The gradient at w is not computed, so its estimate and its proof are infinite
        until `moved_to` supplies one.

    Raises:
        LinAlgError: If the Hessian is not positive definite.
    """
    head, exact = objective.head, objective.hessian(w)
    inverse = exact.inverse()
    proof = Proof.measured(objective, w, exact, inverse) if proved else None
    del exact
    variances = pair_variances(head, inverse)

    def traces_of(rows: Rows) -> ThirdOrderTraces:
        t = head.predictors(w, rows)
        return ThirdOrderTraces.of(head, t, variances(rows, head.has_third_derivative(t)), rows)

    traces = functools.reduce(ThirdOrderTraces.plus, map(traces_of, objective.parts))
    n_rows = np.array(sum(rows.n_rows for rows in objective.parts))
    state = state_of(StoredInverse(head, objective.penalty, inverse), w, traces, n_rows)
    return replace(state, proof=proof)


def state_of(
    curvature: StoredInverse, w: Coefficients, traces: ThirdOrderTraces | None, n_rows: Any
) -> State:
    """Assembles a head's state at the point w, with an estimate of the error that is infinite."""
    precisions = np.tile(curvature.penalty, len(curvature.head.outputs))
    prior = IndependentNormal(0 * precisions, precisions)
    mean, unknown = curvature.head.parameters(w), AccumulatedError.of_fit(math.inf)
    return State(n_rows, prior, curvature, mean, traces, 0.0, accumulated=unknown)


def moved_to(state: State[StoredInverse], end: Reached) -> State:
    """Moves a state to the end of a descent that started from its point.

    A Hessian that was not renewed stays as stale and as noisy as it was, and the estimate says so.

    Args:
        state: The state from which the descent started.
        end: Its end.

    Returns:
        The state there, with its proof and its estimate.
    """
    head, proof = state.curvature.head, state.proof
    old = state.accumulated or AccumulatedError.of_fit(0.0)._replace(shift=math.inf)
    proof = proof and proof.stepped(end.w, end.w - head.coefficients(state.mean), end.moved, 0.0)
    proof = proof and proof.with_gradient(end.gradient, end.error, end.w)
    steps = AccumulatedError.of_fit(abs(end.error) / 2).steps
    shift, levels = old.shift + end.moved, old.levels * np.array([0, 1])
    accumulated = old._replace(steps=steps, shift=shift, gradient=0.0, noise=0.0, levels=levels)
    return replace(
        state, mean=head.parameters(end.w), gradient=None, proof=proof, accumulated=accumulated
    )


def _failed(objective: HeadObjective) -> tuple[State, Fit]:
    """Returns the state of NaNs that stands for a fit whose Hessian is singular in float64."""
    head, c = objective.head, len(objective.penalty)
    r = head.pairs.shape[1]
    inverse = Symmetric(np.broadcast_to(np.nan, (r * (r + 1) // 2, c, c)))
    curvature = StoredInverse(head, objective.penalty, inverse)
    state = state_of(curvature, np.full((r, c), np.nan), None, np.array(np.nan))
    return state, Fit(None, Status.NOT_FINITE, 0, math.inf)
