"""A safe starting point for the fit of a user's model, from only the gradient of its density."""

import jax
import numpy as np

from avu.core.arrays import PerDraw, Vector, Vectors
from avu.core.gaussian import Gaussian
from avu.core.rows import Rows
from avu.models.family import POINTS, Family, energy_slopes
from avu.models.groups import Slopes

# Chosen by hand: the rounds of a start, and the steps in each.
_ROUNDS, _STEPS = 12, 60


def slopes_of(model: Family, rows: Rows, prior: Gaussian | None = None) -> Slopes:
    """Builds a function that evaluates the negative log joint density and its gradient.

    Args:
        model, rows: They define the density.
        prior: None for a NumPyro program, which has its own. Any other model needs one.

    Returns:
        A function from a stack of points to their values and gradients, as NumPy arrays. Any number
        of points shares one compiled program.
    """
    fixed = jax.device_put(rows)

    def slopes(points: Vectors) -> tuple[PerDraw, Vectors]:
        padded = np.resize(points, (-(-len(points) // POINTS), POINTS, points.shape[1]))
        each = [energy_slopes(model, prior, fixed, batch) for batch in padded]
        values, gradients = zip(*each, strict=True)
        return np.concatenate(values)[: len(points)], np.concatenate(gradients)[: len(points)]

    return slopes


def mean_field_start(slopes: Slopes, centre: Vector) -> Gaussian:
    """Fits independent normals roughly, by L-BFGS on the ELBO with a fixed set of draws.

    Unlike a search for the mode, this does not fall into a funnel. Each round rescales by the
    standard deviations so far, so the columns' units do not matter.

    Args:
        slopes: Gives the negative log joint density and its gradient.
        centre: The point to begin from.

    Returns:
        A Gaussian with a diagonal precision, to start a full fit from. It need not have converged.

    References:
        Giordano, Ingram and Broderick (2024), Black Box Variational Inference with a Deterministic
        Objective.
    """
    from scipy.optimize import minimize  # slow to import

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

    origin, options = np.zeros(2 * len(mean)), {"maxiter": _STEPS}
    for _ in range(_ROUNDS):
        with np.errstate(all="ignore"):
            found = minimize(energy, origin, jac=True, method="L-BFGS-B", options=options)
        shift, log_ratio = found.x.reshape(2, -1)
        mean, scale = mean + scale * shift, scale * np.exp(log_ratio)
        gain, last = last, np.sinh(found.fun / 1e3) * 1e3 + (last if last < np.inf else 0.0)
        if gain < np.inf and not gain - last > 0.1:
            break
    return Gaussian(mean, np.diag(scale**-2.0))


def _finite_near(slopes: Slopes, centre: Vector) -> Vector:
    """Returns the centre, or the best of some random points if the density overflows there."""
    points = centre + np.random.default_rng(0).uniform(-2, 2, (4 * POINTS, len(centre)))
    points[0] = centre
    values, gradients = slopes(points)
    values = np.where(np.isfinite(values) & np.isfinite(gradients).all(1), values, np.inf)
    return points[0 if values[0] < np.inf else values.argmin()]
