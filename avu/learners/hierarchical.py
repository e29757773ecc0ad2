"""Gaussian variational inference for a hierarchical model, in time linear in its number of groups.

No term of the density joins two groups, so the best precision is a block-arrowhead matrix, an
`Arrow`. The search runs in NumPy, and needs only the density's gradient at some points.
"""

import functools
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from avu.core.arrays import Status, Vector, Vectors
from avu.core.gaussian import Gaussian
from avu.core.rows import Rows
from avu.learners.learner import Fit, Learner
from avu.learners.saddles import off_saddles
from avu.learners.starts import mean_field_start, slopes_of
from avu.models.groups import Arrow, Derivatives, Groups, Local, Slopes
from avu.statistics.curvature import Dense
from avu.statistics.estimate import FIT_ERROR
from avu.statistics.state import Prior, State, Statistic

# All chosen by hand: the steps that the acceleration remembers, the most passes of a fit, and how
# many may go by without a new best once it is close.
_MEMORY, _MAX_PASSES, _PATIENCE = 20, 1500, 8


class Hierarchical(Learner[Any]):
    """Fits the best Gaussian to a NumPyro program whose groups have parameters of their own.

    Attributes:
        aim: The squared natural-gradient norm at which it stops.
        on_pass: It is called with that norm after each pass.
    """

    aim: float
    on_pass: Callable[[float], object] = float

    name = "variational"
    on_host = True

    def learn(
        self, model: Any, prior: Prior, rows: Rows, statistic: Statistic, start: Gaussian | None
    ) -> tuple[State, Fit]:
        groups, slopes, higher = model.sparse, slopes_of(model, rows), None
        search = functools.partial(fit_groups, groups, slopes, aim=self.aim, on_pass=self.on_pass)
        fit = off_saddles(search(start or mean_field_start(slopes, prior.mean)), slopes, search)
        mean, precision = fit.posterior
        if statistic.rung == "cubic" and fit.status != Status.NOT_FINITE:
            higher = groups.higher(slopes, mean, groups.arrow(precision).root())
        state = State(rows.n_rows, prior, Dense(precision), mean, higher, 1.0)
        return replace(state, accumulated=fit.accumulated), fit


class Point(NamedTuple):
    """One Gaussian of the search.

    Attributes:
        mean, precision: The Gaussian.
        root: Each group's Cholesky factor of its local covariance.
        found: The objective's derivatives, averaged over the Gaussian.
        residual: The natural gradient, flattened, in the Gaussian's own whitened coordinates.
        energy: The free energy, up to a constant.
    """

    mean: Vector
    precision: Arrow
    root: Local
    found: Derivatives
    residual: np.ndarray
    energy: float

    @property
    def norm(self) -> float:
        """The squared norm of the natural gradient."""
        return float(self.residual @ self.residual)


def stationary(
    groups: Groups,
    derivatives: Callable[[Vector, Local], Derivatives],
    start: tuple[Vector, Arrow],
    aim: float,
    on_pass: Callable[[float], object] = float,
) -> tuple[Point | None, int]:
    """Finds the Gaussian whose expected gradient is 0 and whose expected Hessian is its precision.

    The steps are natural gradients. Those alone converge slowly, since the group-level scale and
    every group's variance depend on each other, so Anderson acceleration extrapolates them.

    Args:
        groups: The positions of the shared parameters and of each group's.
        derivatives: Gives the objective's expected derivatives, from a mean and local factors.
        start: The first mean and precision.
        aim: The squared natural-gradient norm at which to stop. If it is infinite, the start is
            only evaluated.
        on_pass: It is called with that norm after each evaluation.

    Returns:
        The best point found, which may fall short of `aim`, and the number of passes. The point is
        None if the start is not positive definite, or the objective is not finite there.

    References:
        Khan and Rue (2023), The Bayesian Learning Rule.
        Anderson (1965), Iterative procedures for nonlinear integral equations.
    """
    n_passes, g = 0, len(groups.shared)
    double = np.where(np.arange(groups.local.shape[1]) < g, 1.0, 0.5**0.5)

    def at(mean: Vector, precision: Arrow) -> Point | None:
        nonlocal n_passes
        n_passes += 1
        try:
            root = precision.root()
        except np.linalg.LinAlgError:
            return None
        found = derivatives(mean, root)
        excess = groups.congruent(found.hessian.plus(precision, -1), root)
        parts = *groups.whitened(root, found.gradient), excess.shared / 2**0.5, excess.own * double
        energy = float(found.value - groups.log_determinant(root))
        point = Point(mean, precision, root, found, np.concatenate(parts, axis=None), energy)
        on_pass(point.norm)
        return point if np.isfinite(point.norm + energy) else None

    def stepped(point: Point, length: float) -> list[Any]:
        step = groups.unwhitened(point.root, *groups.whitened(point.root, point.found.gradient))
        excess = point.found.hessian.plus(point.precision, -1)
        return [np.asarray(point.mean - length * step), *point.precision.plus(excess, length)]

    best = point = at(*start)
    history, length, waited = deque[Point](maxlen=_MEMORY), 1.0, 0
    while point and best and best.norm > aim and n_passes < _MAX_PASSES and length > 1e-12:
        if waited > _PATIENCE and best.norm < FIT_ERROR:
            break
        history.append(point)
        changes = np.array([old.residual - point.residual for old in history]).T
        scales = np.linalg.norm(changes, axis=0) + 1e-300
        shares = np.linalg.lstsq(changes / scales, -point.residual, rcond=1e-7)[0] / scales
        shares[-1] = 1 - shares[:-1].sum()
        each = zip(*map(functools.partial(stepped, length=length), history), strict=True)
        mean, *precision = (np.tensordot(shares, np.array(parts), 1) for parts in each)
        new = at(mean, Arrow(*precision))
        # Close in, rounding and the rule's own error hide the fall in the energy.
        slack = 1e-3 + 1e-9 * abs(point.energy)
        if new and (
            new.energy < point.energy + slack * (new.norm < 4 * point.norm) or new.norm < best.norm
        ):
            if len(history) == 1 or new.norm < point.norm:
                length = min(1.0, 1.5 * length)
            point = new
        else:
            length *= 0.3 if len(history) == 1 else 1.0
            history.clear()
        waited = 0 if point.norm < best.norm / 2 else waited + 1
        best = point if point.norm < best.norm or point.energy < best.energy - 1.0 else best
    return best, n_passes


def fit_groups(
    groups: Groups, slopes: Slopes, start: Gaussian, aim: float, on_pass: Callable[[float], object]
) -> Fit:
    """Minimises KL(q || p(W | D)) over all Gaussians q, for a hierarchical model.

    Args:
        groups, aim, on_pass: As for `stationary`.
        slopes: Gives the negative log joint density and its gradient.
        start: The first Gaussian. Any entries of its precision that join two groups are ignored.

    Returns:
        The Gaussian, with a dense precision, and how the fit ended.
    """
    derivatives = functools.partial(groups.expected, slopes, third=False)
    with np.errstate(all="ignore"):
        first = start.mean, groups.arrow(start.precision)
        point, n_passes = stationary(groups, derivatives, first, aim, on_pass)
    if point is None:
        return Fit(start, Status.NOT_FINITE, n_passes, np.array(np.inf))
    status = Status.OK if point.norm <= max(aim, FIT_ERROR) else Status.NOT_CONVERGED
    q = Gaussian(point.mean, groups.dense(point.precision))
    return Fit(q, status, n_passes, np.array(point.norm))


def gaussian_from_draws(groups: Groups, draws: Vectors) -> Gaussian:
    """Fits a Gaussian to draws of a hierarchical model, with a precision that joins no two groups.

    Args:
        groups: The positions of the shared parameters and of each group's.
        draws: One in each row. At most 1,000, evenly spaced, are used for the covariances.

    Returns:
        The Gaussian with the draws' mean, and their covariance within each group's parameters
        together with the shared ones.
    """
    mean, g = draws.mean(0), len(groups.shared)
    local = (draws - mean)[:: -(-len(draws) // 1000), groups.local].transpose(1, 0, 2)
    inverse = np.linalg.inv(np.linalg.cholesky(local.mT @ local / local.shape[1]))
    white = Arrow(np.eye(g), np.broadcast_to(np.eye(local.shape[2])[g:], inverse[:, g:].shape))
    return Gaussian(mean, groups.dense(groups.congruent(white, inverse)))
