"""Averages over a distribution: quadrature rules for a normal, and smoothed importance weights."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from avu.core.arrays import PerDraw

# Above this, an average of weights cannot be trusted however many they are. See `pareto_limit`.
MAX_PARETO_K = 0.7
# Chosen by hand. The tail's shape says nothing when the largest weight is so close to the mean, or
# all are so close to one another.
MIN_EFFECTIVE, _HARMLESS_RATIO, _NEARLY_CONSTANT = 50, 2.5, 0.05
_BATCHES = 40  # of a chain; chosen by hand


class Rule(NamedTuple):
    """A quadrature rule for a standard normal: E f is about sum_i weights_i f(nodes_i)."""

    nodes: Float[np.ndarray, "node d"]
    weights: Float[np.ndarray, " node"]


def _copied(make: Callable[..., Rule]) -> Callable[..., Rule]:
    """Caches a rule, and gives each caller its own copy.

    JAX remembers an array's first conversion, so a shared array that float32 code had used would
    stay float32 under float64.
    """
    cached = functools.cache(make)
    return functools.wraps(make)(lambda *sizes: Rule(*map(np.copy, cached(*sizes))))


@_copied
def gauss_hermite(size: int, per_axis: int) -> Rule:
    """Returns the product Gauss-Hermite rule for a standard normal in `size` dimensions.

    It has `per_axis` nodes along each axis, and is exact for polynomials of degree below twice that
    in each coordinate.
    """
    line, mass = np.polynomial.hermite_e.hermegauss(per_axis)
    weights = np.prod(list(itertools.product(mass, repeat=size)), axis=1)
    return Rule(np.array(list(itertools.product(line, repeat=size))), weights / weights.sum())


@_copied
def trapezoid(count: int) -> Rule:
    """Returns a rule for a standard normal in one dimension, on `count` even nodes from -8 to 8.

    It resolves a sharp bend near the centre better than Gauss-Hermite does.
    """
    line = np.linspace(-8, 8, count)
    mass = np.exp(-(line**2) / 2)
    return Rule(line[:, None], mass / mass.sum())


@_copied
def sobol(size: int, pairs: int) -> Rule:
    """Returns a quasi-Monte Carlo rule for a standard normal, from antithetic Sobol' points.

    The nodes are rescaled to a covariance of exactly I, so the rule is exact for cubics.

    Args:
        size: The number of dimensions.
        pairs: Half the number of nodes. It must be a power of 2, and well above `size`.
    """
    from scipy.stats import norm, qmc  # slow to import

    half = norm.ppf(qmc.Sobol(size, scramble=False).random(2 * pairs)[pairs:])
    return Rule(antithetic(half), np.full(2 * pairs, 0.5 / pairs))


def antithetic(half: np.ndarray) -> np.ndarray:
    """Joins some points with their negatives, and rescales them to a covariance of exactly I."""
    half = half @ np.linalg.inv(np.linalg.cholesky(half.T @ half / len(half))).T
    return np.concatenate([half, -half])


def power_of_two(at_least: int) -> int:
    """Returns the smallest power of 2 that is no less than this positive number."""
    return 1 << (at_least - 1).bit_length()


def pareto_limit(n_draws: int) -> float:
    """Gives the largest Pareto k at which an average of so many weights can be trusted.

    For S draws it is min(1 - 1 / log10(S), 0.7), which reaches 0.7 at about 2,200.

    References:
        Vehtari, Simpson, Gelman, Yao and Gabry (2024), Pareto Smoothed Importance Sampling.
    """
    return min(1 - 1 / math.log10(max(n_draws, 2)), MAX_PARETO_K)


@dataclass(frozen=True)
class Smoothed:
    """Pareto-smoothed importance weights, with their diagnostics.

    Attributes:
        log_weights: On the scale of the raw ones. All are NaN if a raw one was NaN or +inf.
        pareto_k: The shape of the weights' tail. Their variance is infinite from 0.5 upwards.
    """

    log_weights: PerDraw
    pareto_k: float

    @functools.cached_property
    def log_mean(self) -> float:
        """The log of the mean weight."""
        return log_of_mean(self.log_weights)

    @functools.cached_property
    def ratios(self) -> PerDraw:
        """Each weight divided by the mean weight."""
        return np.exp(self.log_weights - self.log_mean)

    @property
    def effective_size(self) -> float:
        """The effective number of draws, (sum w)^2 / sum w^2."""
        return float(len(self.log_weights) / (self.ratios**2).mean())

    @property
    def standard_error(self) -> float:
        """The standard error of `log_mean`, if the draws are independent."""
        return float(self.ratios.std() / np.sqrt(len(self.log_weights)))

    @property
    def reliable(self) -> bool:
        """Whether an average under these weights can be trusted.

        That needs `MIN_EFFECTIVE` effective draws, and either a k within `pareto_limit` or no
        weight far above the mean. It is False if any diagnostic is NaN.
        """
        limit = pareto_limit(len(self.log_weights))
        tame = self.pareto_k <= limit or self.ratios.max() < _HARMLESS_RATIO
        return bool(tame and not np.isnan(self.pareto_k) and self.effective_size >= MIN_EFFECTIVE)


def chain_error(values: Float[np.ndarray, "draw ..."]) -> np.ndarray:
    """Estimates the standard error of a mean along a Markov chain, by batch means.

    Args:
        values: At least 40 draws along the first axis, in the chain's order.

    Returns:
        The error for each entry of a draw. It is never less than for independent draws.
    """
    count = len(values)
    means = values[: count // _BATCHES * _BATCHES].reshape(_BATCHES, -1, *values.shape[1:]).mean(1)
    return np.sqrt(np.maximum(means.var(0, ddof=1) / _BATCHES, values.var(0) / count))


def log_of_mean(logs: PerDraw) -> float:
    """Returns log(mean(exp(logs))), without overflow."""
    top = np.max(logs)
    return float(top + np.log(np.exp(logs - top).mean()) if np.isfinite(top) else top)


def smooth(log_weights: PerDraw) -> Smoothed:
    """Applies Pareto smoothing to importance weights, which replaces the largest by a fitted tail.

    Weights within 5% of one another have no tail worth fitting, and a fit would raise false alarms.
    They are left as they are, with k = -1, the value for a bounded, flat distribution.

    Args:
        log_weights: The log of each draw's weight, which need not be normalised.

    Returns:
        The smoothed weights. If no tail can be fitted, they are unchanged and k is infinite.

    References:
        Vehtari, Simpson, Gelman, Yao and Gabry (2024), Pareto Smoothed Importance Sampling.
    """
    from arviz_stats.base import array_stats

    log_weights = np.asarray(log_weights, np.float64)
    if not np.isfinite(top := log_weights.max()):
        return Smoothed(np.full_like(log_weights, np.nan), np.nan)
    if top - log_weights.min() < _NEARLY_CONSTANT:
        return Smoothed(log_weights, -1.0)
    try:
        # psislw negates its input, and normalises its output.
        with np.errstate(all="ignore"):
            result, tail = array_stats.psislw(top - log_weights)
    except ValueError:  # the largest weights are all equal, or too few to fit
        return Smoothed(log_weights, np.inf)
    # The median weight is not smoothed, so it restores the scale.
    kept = np.argpartition(log_weights, len(log_weights) // 2)[len(log_weights) // 2]
    if not np.isfinite(shift := log_weights[kept] - result[kept]):
        return Smoothed(log_weights, np.inf)
    return Smoothed(result + shift, float(tail))
