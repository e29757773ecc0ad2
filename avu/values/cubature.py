"""Fixed rules for averages over a standard normal. Fresh noise would swamp a KL of 1e-5."""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from avu.values.precision import Array


class Rule(NamedTuple):
    nodes: Array
    weights: Array


@functools.cache
def gauss_hermite(size: int, per_axis: int) -> Rule:
    """Exact for polynomials of degree below 2 `per_axis` in each coordinate."""
    line, mass = np.polynomial.hermite_e.hermegauss(per_axis)
    weights = np.prod(list(itertools.product(mass, repeat=size)), axis=1)
    return Rule(np.array(list(itertools.product(line, repeat=size))), weights / weights.sum())


@functools.cache
def trapezoid(count: int) -> Rule:
    """In one dimension. It resolves a sharp bend near the centre better than Gauss-Hermite."""
    line = np.linspace(-8, 8, count)
    mass = np.exp(-(line**2) / 2)
    return Rule(line[:, None], mass / mass.sum())


@functools.cache
def sobol(size: int, pairs: int) -> Rule:
    """Antithetic Sobol' points with covariance I, so exact for cubics. `pairs` is a power of 2."""
    from scipy.stats import norm, qmc  # slow to import

    half = norm.ppf(qmc.Sobol(size, scramble=False).random(2 * pairs)[pairs:])
    half = half @ np.linalg.inv(np.linalg.cholesky(half.T @ half / pairs)).T
    return Rule(np.concatenate([half, -half]), np.full(2 * pairs, 0.5 / pairs))


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
