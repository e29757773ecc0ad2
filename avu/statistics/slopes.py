"""A column's slopes, and the loss that its outliers would feel if the slopes changed order.

An outlier on the side that fits its target costs nothing, and supplies no precision. So nothing in
a state shows that it would stop a slope at zero, or from overtaking that of another class.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
import scipy
from jaxtyping import Float

from avu.core.arrays import Matrix, Vector

# The least ratio of mean to root mean square for values of one sign within a factor of 4.
_ONE_SIGN = 0.8
# A loss takes a few units of its predictor to bend, and the series follows it that far.
_BEND = 2.0
# Below this a predictor's spread is rounding, as for a column that is only an offset.
_ROUNDING = 1e-6

# One column of `Magnitudes`.
_OfColumn: TypeAlias = Float[np.ndarray, "3 bin"]


class Slopes(NamedTuple):
    """The Gaussian posterior of how fast each outcome's log probability grows with a column.

    Only differences between the outcomes matter.
    """

    mean: Vector
    covariance: Matrix

    @classmethod
    def of_coefficients(cls, mean: Vector, covariance: Matrix) -> "Slopes":
        """Takes a coefficient for each class, or a single one, which is set against zero."""
        padding = (0, int(len(mean) == 1))
        return cls(np.pad(mean, padding), np.pad(covariance, padding))

    def gaps_to(self, outcome: int, size: float) -> tuple[Vector, Vector]:
        """Gives the mean and standard deviation of the outcome's slope less each of the others.

        Both are multiplied by `size`, so they are those of a predictor at that value of the column.
        """
        sums = self.covariance.diagonal() + self.covariance[outcome, outcome]
        variance = np.maximum(sums - 2 * self.covariance[outcome], _ROUNDING**2 * sums)
        return size * (self.mean[outcome] - self.mean), (size * variance**0.5).clip(_ROUNDING)


def root_of_tail_loss(z: Vector, spread: Vector, count: float) -> Vector:
    """Gives the root of the expected loss of rows that cost nothing while a predictor is positive.

    The loss grows like the predictor on the other side, so its mean is s (phi(z) - z Phi(-z)).

    Args:
        z: How many standard deviations the predictor's mean is from zero.
        spread: Its standard deviation s.
        count: The number of rows.
    """
    tail = np.exp(-(z.clip(-40, 40) ** 2) / 2) / (2 * np.pi) ** 0.5 - z * scipy.special.ndtr(-z)
    return (count * (spread - _BEND).clip(0) * tail.clip(0)) ** 0.5


def pull_at_mean(z: Vector, spread: Vector, count: float) -> Vector:
    """Gives such rows' logistic gradient at the mean, per standard deviation.

    It takes the place of `root_of_tail_loss` for a fit that does not average over the far tail.
    """
    return count * (spread - _BEND).clip(0) * scipy.special.expit(-z * spread)


def rise_in_tail(
    old: Slopes,
    new: Slopes,
    outlying: _OfColumn,
    measure: Callable[[Vector, Vector, float], Vector] = root_of_tail_loss,
) -> Vector:
    """Estimates how hard outliers that fitted the old slopes would resist the new ones.

    A positive outlier goes to the outcome with the largest slope, and a negative one to that with
    the smallest. That outcome must keep its lead over each of the others.

    Args:
        old, new: The slopes before and after a request.
        outlying: The outliers' sums by order of magnitude.
        measure: What the outliers feel, in the units of the square root of a KL.

    Returns:
        The rise in that measure, for each outcome as the rival.
    """
    count, total, squares = outlying
    size = _size_of(outlying)
    lean = total / (_ONE_SIGN * (count * squares).clip(np.finfo(float).tiny) ** 0.5)
    rises = []
    for side in (1, -1):
        number, winner = count @ (1 + side * lean).clip(0, 1), int((side * old.mean).argmax())
        gaps = old.gaps_to(winner, size), new.gaps_to(winner, size)
        before, after = (measure(side * gap / sd, sd, number) for gap, sd in gaps)
        rises.append((after - before).clip(0))
    return np.max(rises, axis=0)


def squared_move(old: Slopes, new: Slopes, outlying: _OfColumn) -> float:
    """Gives the largest squared move of a gap between slopes, in its mean and its log scale."""
    winner, size = int(old.mean.argmax()), _size_of(outlying)
    (before, old_sd), (after, sd) = old.gaps_to(winner, size), new.gaps_to(winner, size)
    return float((((after - before) / sd) ** 2 + np.log(sd / old_sd) ** 2).max())


def widest_gap(slopes: Slopes, outlying: _OfColumn) -> float:
    """Gives the largest standard deviation of a gap between two of the outliers' predictors."""
    size = _size_of(outlying)
    return max(float(slopes.gaps_to(k, size)[1].max()) for k in range(len(slopes.mean)))


def _size_of(outlying: _OfColumn) -> float:
    return float(outlying[2].sum() / outlying[0].sum()) ** 0.5
