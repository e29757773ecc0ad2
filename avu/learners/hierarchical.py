"""Gaussian variational inference for a user's program: a safe start, and a hierarchy's sparse fit.

Both are driven from the host, and need only the density's gradient at some points.
"""

import functools
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy

from avu.core.arrays import PerDraw, Status, Vector, Vectors
from avu.core.gaussian import Gaussian
from avu.core.rows import Rows
from avu.learners.variational import FIT_ERROR, Fit
from avu.models.family import POINTS, Family, energy_slopes
from avu.models.groups import Arrow, Derivatives, Groups, Local, Slopes

# All chosen by hand: the rounds of a start, and the steps in each; the steps that the acceleration
# remembers, the most passes of a fit, and how many may go by without a new best once it is close.
_ROUNDS, _STEPS, _MEMORY, _MAX_PASSES, _PATIENCE = 12, 60, 20, 1500, 8


def slopes_of(model: Family, rows: Rows, prior: Gaussian | None = None) -> Slopes:
    """Of the negative log joint density. Any number of points shares one compiled program.

    A NumPyro program has its own prior, and any other model needs one.
    """
    fixed = jax.device_put(rows)

    def slopes(points: Vectors) -> tuple[PerDraw, Vectors]:
        padded = np.resize(points, (-(-len(points) // POINTS), POINTS, points.shape[1]))
        values, gradients = zip(
            *[energy_slopes(model, prior, fixed, p) for p in padded], strict=True
        )
        return np.concatenate(values)[: len(points)], np.concatenate(gradients)[: len(points)]

    return slopes


def mean_field_start(slopes: Slopes, centre: Vector) -> Gaussian:
    """Independent normals, by L-BFGS on fixed draws (Giordano, Ingram and Broderick 2024).

    Unlike a mode, it does not fall into a funnel. Each round rescales by the spreads so far, so the
    columns' units do not matter.
    """
    half = np.random.default_rng(0).standard_normal((POINTS // 2, len(centre)))
    noise = np.concatenate([half, -half]) / np.sqrt((half**2).mean(0))
    mean, scale, last = _finite_near(slopes, centre), np.full(len(centre), 0.01), np.inf

    def energy(change: np.ndarray) -> tuple[float, np.ndarray]:
        shift, log_ratio = change.reshape(2, -1)
        moves = noise * scale * np.exp(log_ratio)
        values, gradients = slopes(mean + scale * shift + moves)
        value = values.mean() - (np.log(scale) + log_ratio).sum()
        slope = np.r_[scale * gradients.mean(0), (gradients * moves).mean(0) - 1]
        if not np.isfinite(value + slope.sum()):
            return np.inf, np.zeros_like(slope)
        # The same minimum, but an overflow far out no longer ends the line search.
        excess = value - (last if last < np.inf else 0.0)
        return np.arcsinh(excess / 1e3) * 1e3, slope / np.hypot(1, excess / 1e3)

    for _ in range(_ROUNDS):
        with np.errstate(all="ignore"):
            found = scipy.optimize.minimize(
                energy,
                np.zeros(2 * len(mean)),
                jac=True,
                method="L-BFGS-B",
                options={"maxiter": _STEPS},
            )
        shift, log_ratio = found.x.reshape(2, -1)
        mean, scale = mean + scale * shift, scale * np.exp(log_ratio)
        gain, last = last, np.sinh(found.fun / 1e3) * 1e3 + (last if last < np.inf else 0.0)
        if gain < np.inf and not gain - last > 0.1:
            break
    return Gaussian(mean, np.diag(scale**-2.0))


def _finite_near(slopes: Slopes, centre: Vector) -> Vector:
    """The centre, unless the gradient overflows there. Then it is the best of some other points."""
    points = centre + np.random.default_rng(0).uniform(-2, 2, (4 * POINTS, len(centre)))
    points[0] = centre
    values, gradients = slopes(points)
    values = np.where(np.isfinite(values) & np.isfinite(gradients).all(1), values, np.inf)
    return points[0 if values[0] < np.inf else values.argmin()]


class Point(NamedTuple):
    """A Gaussian, with the natural gradient there in its own whitened coordinates."""

    mean: Vector
    precision: Arrow
    root: Local
    found: Derivatives
    residual: np.ndarray
    energy: float

    @property
    def norm(self) -> float:
        return float(self.residual @ self.residual)


def stationary(
    groups: Groups,
    derivatives: Callable[[Vector, Local], Derivatives],
    start: tuple[Vector, Arrow],
    aim: float,
    on_pass: Callable[[float], object] = float,
) -> tuple[Point | None, int]:
    """The Gaussian whose expected gradient is 0 and whose expected Hessian is its precision.

    Steps are natural gradients (Khan and Rue 2023). A hierarchy's scale pulls on every group's
    spread, which makes them slow, so they are extrapolated (Anderson 1965). Also counts the passes.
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
        logs = np.log(np.diagonal(root, axis1=1, axis2=2))
        energy = float(found.value - logs[0, :g].sum() - logs[:, g:].sum())
        point = Point(mean, precision, root, found, np.concatenate(parts, axis=None), energy)
        on_pass(point.norm)
        return point if np.isfinite(point.norm + energy) else None

    def stepped(point: Point, length: float) -> list[Any]:
        step = groups.coloured(point.root, *groups.whitened(point.root, point.found.gradient))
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
            length = (
                min(1.0, 1.5 * length) if len(history) == 1 or new.norm < point.norm else length
            )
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
    """argmin_q KL(q || p(W | D)) among all Gaussians. The minimum's precision is an arrow."""
    derivatives = functools.partial(groups.expected, slopes, third=False)
    with np.errstate(all="ignore"):
        first = start.mean, groups.arrow(start.precision)
        point, n_passes = stationary(groups, derivatives, first, aim, on_pass)
    if point is None:
        return Fit(start, Status.NOT_FINITE, n_passes, np.array(np.inf))
    status = Status.OK if point.norm <= max(aim, FIT_ERROR) else Status.NOT_CONVERGED
    q = Gaussian(point.mean, groups.dense(point.precision))
    return Fit(q, status, n_passes, np.array(point.norm))


def like_draws(groups: Groups, draws: Vectors) -> Gaussian:
    """The Gaussian with an arrow for its precision that has the draws' local covariances."""
    mean, g = draws.mean(0), len(groups.shared)
    local = (draws - mean)[:: -(-len(draws) // 1000), groups.local].transpose(1, 0, 2)
    inverse = np.linalg.inv(np.linalg.cholesky(local.mT @ local / local.shape[1]))
    white = Arrow(np.eye(g), np.broadcast_to(np.eye(local.shape[2])[g:], inverse[:, g:].shape))
    return Gaussian(mean, groups.dense(groups.congruent(white, inverse)))
