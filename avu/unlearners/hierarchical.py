"""Unlearning for a hierarchy, on the host, in time that is linear in its groups.

Its scale pulls on every group's spread, and that on the scale again, so one cubic step is not
enough. Here the retained rows' Taylor series is solved to convergence, with the prior exact. A
group that loses its last row has no series left at all. No network takes part.
"""

import functools
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Bool

from avu.core.arrays import Array, Status, Vector, Vectors
from avu.core.gaussian import Gaussian
from avu.core.rows import Rows
from avu.learners.hierarchical import stationary
from avu.learners.variational import FIT_ERROR, Fit
from avu.models.groups import Arrow, Derivatives, GroupedThird, Groups, Local, Slopes
from avu.unlearners.estimate import Drift
from avu.unlearners.state import State
from avu.unlearners.unlearner import Info

if TYPE_CHECKING:
    from avu.models.numpyro_program import Program

# What a receipt calls this method.
SERIES = "taylor"
# The series is solved until so small a share of the first squared gradient is left.
_LEFT, _ROUNDING = 1e-9, 1e-16


def grouped_state(
    groups: Groups, slopes: Slopes, fit: Fit, prior: Gaussian, n_rows: Array, rung: str
) -> State:
    """T(D) for a hierarchy's fit. `slopes` are those of its whole joint density."""
    (mean, precision), higher = fit.posterior, None
    if rung == "cubic" and fit.status != Status.NOT_FINITE:
        higher = groups.higher(slopes, mean, groups.arrow(precision).root())
    drift = Drift.of_fit(fit.posterior, max(float(fit.kl_estimate) - FIT_ERROR, 0.0))
    return State(n_rows, prior, precision, mean, higher, 1.0, drift=drift)


def unlearn_groups(
    model: "Program", state: State, rows: Rows, emptied: Bool[np.ndarray, " k"]
) -> tuple[State, Info] | None:
    """None if the series has no solution.

    The estimate is the series' last term: the change after Newton's step or, with no third
    derivative, the whole change.
    """
    groups, higher, origin = model.sparse, state.higher, state.mean
    assert groups is not None and state.drift is not None
    precision = groups.arrow(state.precision)
    try:
        root = precision.root()
    except np.linalg.LinAlgError:  # another method has left a precision that is no arrow
        return None
    covariances, cubic = root @ root.mT, isinstance(higher, GroupedThird)
    of_prior = functools.partial(groups.expected, lambda at: jax.device_get(model.prior_slopes(at)))
    of_rows = functools.partial(
        groups.expected, lambda at: jax.device_get(model.row_slopes(rows, at))
    )
    whole = Derivatives(np.zeros(()), 0 * origin, precision, higher.third if cubic else None)  # type: ignore[union-attr]
    prior = of_prior(origin, root, cubic)
    _, slope, curvature, third = whole.plus(prior, -1).plus(of_rows(origin, root, cubic), -1)
    slope[groups.own[emptied]] = 0.0
    curvature, third = curvature.without(emptied), third and third.without(emptied)

    def derivatives(mean: Vector, new_root: Local) -> Derivatives:
        step, widening = mean - origin, new_root @ new_root.mT - covariances
        pull = groups.times(curvature, step)
        value = step @ (slope + pull / 2) + _inner(curvature, widening) / 2
        series = Derivatives(value, slope + pull, curvature, None)
        if third:
            square = step[groups.local][:, :, None] * step[groups.local][:, None]
            bent, spread = groups.against(third, np.stack([square, widening])) / 2
            series = series.plus(
                Derivatives(
                    step @ (bent / 3 + spread), bent + spread, groups.along(third, step), None
                )
            )
        return series.plus(of_prior(mean, new_root, False))

    with np.errstate(all="ignore"):
        first, _ = stationary(groups, derivatives, (origin, curvature.plus(prior.hessian)), np.inf)
        if first is None:
            return None
        pull = groups.whitened(first.root, slope + prior.gradient)
        newton = origin - groups.coloured(first.root, *pull), first.precision
        aim = _LEFT * first.norm + _ROUNDING
        end, _ = stationary(groups, derivatives, newton, aim)
    if end is None or not end.norm <= 1e4 * aim:
        return None
    q = Gaussian(end.mean, groups.dense(end.precision))
    if third and isinstance(higher, GroupedThird):
        renewed: Any = of_prior(end.mean, end.root, True).third
        higher = GroupedThird(groups, third.plus(renewed), higher.fourth.without(emptied))
    error = _kl(groups, (end.mean, end.root), newton if cubic else (origin, precision))
    n_rows = state.n_rows - rows.n_rows
    step = np.concatenate(
        groups.whitened(end.root, groups.times(end.precision, end.mean - origin)), axis=None
    )
    drift = state.drift.moved(error, state.n_rows / n_rows, step, n_rows)
    new = replace(state, n_rows=n_rows, mean=q.mean, precision=q.precision, higher=higher)
    return replace(new, drift=drift), Info(q, True, True, drift.kl, error)


def _inner(arrow: Arrow, blocks: Local) -> Array:
    """tr(M B), from the local blocks of a symmetric B."""
    g = len(arrow.shared)
    cross = (arrow.own * blocks[:, g:]).sum() + (arrow.own[..., :g] * blocks[:, g:, :g]).sum()
    return (arrow.shared * blocks[0, :g, :g]).sum() + cross


def _kl(groups: Groups, q: tuple[Vector, Local], p: tuple[Vector, Arrow]) -> float:
    g, gap = len(groups.shared), q[0] - p[0]
    logs = np.log(np.diagonal(p[1].root(), axis1=1, axis2=2) / np.diagonal(q[1], axis1=1, axis2=2))
    spread = _inner(p[1], q[1] @ q[1].mT) - len(gap) + 2 * (logs[0, :g].sum() + logs[:, g:].sum())
    return float(max(spread, 0.0) + gap @ groups.times(p[1], gap)) / 2


def transported(groups: Groups, old: Gaussian, new: Gaussian, draws: Vectors) -> Vectors:
    """The triangular map between two such Gaussians: the shared parameters, then each group's."""
    before, after = (groups.arrow(q.precision).root() for q in (old, new))
    maps, offsets = after @ np.linalg.inv(before), draws - old.mean
    return new.mean + groups.coloured(maps, offsets[:, groups.shared], offsets[:, groups.own])
