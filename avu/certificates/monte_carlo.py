"""Averages over an unlearned distribution that need not be Gaussian.

Such a distribution is a `Flow`, or any NumPyro distribution over the parameters. What has a closed
form for a Gaussian is then a Monte Carlo estimate, and a certificate that uses one says so.
"""

from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from avu.core.arrays import PerDraw, Vectors
from avu.core.compilation import compiled
from avu.core.gaussian import Gaussian, compiled_kl
from avu.core.rows import Rows
from avu.models.expectations import expected_total_loss
from avu.models.family import Family
from avu.models.model import total_losses

# A `Gaussian`, a `Flow` or a NumPyro distribution.
Unlearned: TypeAlias = Any
# Chosen by hand: the draws of an average, and the most that are held in the flow at once.
DRAWS, _AT_ONCE = 4000, 2000
# Chosen by hand: below this mean square of their log ratio, two distributions count as close.
_CLOSE = 0.1


class Average(NamedTuple):
    """An expectation, with its standard error. That is None if the value is exact."""

    value: float
    standard_error: float | None = None

    @classmethod
    def of(cls, samples: PerDraw) -> "Average":
        """Averages independent samples. If any is not finite, the result is infinite."""
        if not np.isfinite(samples).all():
            return cls(np.inf, np.inf)
        return cls(float(np.mean(samples)), float(np.std(samples) / np.sqrt(len(samples))))


def draws_of(q: Unlearned, rng: np.random.Generator, count: int = DRAWS) -> np.ndarray:
    """Takes independent draws of q, one in each row."""
    if hasattr(q, "log_prob"):
        return np.asarray(_sample(q, jax.random.key(rng.integers(2**31)), count))
    return _in_pieces(q.draws, rng.standard_normal((count, q.mean.size)))


def log_density_of(q: Unlearned, points: Vectors) -> np.ndarray:
    """Gives log q at each row of `points`."""
    if hasattr(q, "log_prob"):
        return _in_pieces(lambda piece: _log_prob(q, piece), points)
    return _in_pieces(q.log_density, points)


def divergence(q: Unlearned, p: Unlearned, rng: np.random.Generator) -> Average:
    """Gives KL(q || p): in closed form for two Gaussians, and otherwise from draws of q.

    With r = log(q / p) it is the mean of r. Where the two are close, exp(-r) - 1 is added, whose
    mean is zero. That cancels most of the noise, and makes every term positive.
    """
    if isinstance(q, Gaussian) and isinstance(p, Gaussian):
        return Average(float(compiled_kl(q, p)))
    draws = draws_of(q, rng)
    ratios = log_density_of(q, draws) - log_density_of(p, draws)
    return Average.of(ratios + np.expm1(-ratios) if np.mean(ratios**2) < _CLOSE else ratios)


def expected_loss(model: Family, q: Unlearned, rows: Rows, rng: np.random.Generator) -> Average:
    """Gives -E_q log p(rows | W): by quadrature for a Gaussian, and otherwise from draws."""
    if isinstance(q, Gaussian):
        return Average(float(expected_total_loss(model, q, rows)))
    return Average.of(np.asarray(total_losses(model, rows, draws_of(q, rng))))


def _in_pieces(function: Any, points: Vectors) -> np.ndarray:
    starts = range(0, len(points), _AT_ONCE)
    return np.concatenate([function(points[start : start + _AT_ONCE]) for start in starts])


@compiled(2)
def _sample(q: Any, key: jax.Array, count: int) -> Vectors:
    return q.sample(key, (count,))


@compiled()
def _log_prob(q: Any, points: Vectors) -> PerDraw:
    return q.log_prob(points)
