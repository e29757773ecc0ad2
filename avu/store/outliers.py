"""The error of a request to a Gaussian posterior in whose columns gross outliers stay.

An outlier that stays can hold its coefficient almost alone, and let go after a short step. No
derivative need show that, so a regression keeps the sums of its numbers by order of magnitude.
"""

from collections.abc import Iterable

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from avu.core.arrays import Matrix, Positions, Vector
from avu.core.rows import Rows
from avu.models.linear import Linear
from avu.statistics.magnitudes import EDGES, Magnitudes, magnitudes_of, outliers_in
from avu.statistics.state import State
from avu.store.preprocessor import Preprocessor
from avu.store.standardising import numbers_in
from avu.tables.schema import Term

# Chosen on simulated tables with several outliers, with other seeds than the benchmark's.
_WITHOUT_THIRD, _WITH_THIRD = 12.0, 0.2
# Below this share of a coefficient's precision, the state may not have felt its outliers at all.
_UNFELT = 0.3
# The least ratio of mean to root mean square for values of one sign within a factor of 4.
_ONE_SIGN = 0.8

# The places of some columns' coefficients in each linear predictor.
_PerPredictor = Int[np.ndarray, "k c"]


def needs_magnitudes(prep: Preprocessor, state: State) -> bool:
    """Says whether this is a regression in which a row's curvature changes with its predictor."""
    structured = prep.program or prep.series or prep.schema.groups
    return not (structured or isinstance(prep.model, Linear)) and state.draws is None


def magnitudes_of_numbers(prep: Preprocessor, raw: Iterable[Rows]) -> Magnitudes:
    """Sums the encoded columns that are not levels, so no request changes which those are."""
    numbers = ~prep.schema.indicators
    return np.sum([magnitudes_of(rows._replace(x=rows.x[:, numbers])) for rows in raw], axis=0)


def error_among_outliers(
    prep: Preprocessor, sums: Magnitudes, changed: Magnitudes, old: State, new: State
) -> float:
    """Estimates what the outliers that stay add to a step's error, as the square root of a KL.

    It grows with the move of their coefficient, in its mean and its log scale, times the share of
    its precision that the other rows cannot account for. An ordinary row hardly moves such a
    coefficient. A third derivative follows it much further, unless the loss is redescending, when
    a refit may give the outliers up and land in another optimum.

    Args:
        prep: The coordinates of both states.
        sums: From `magnitudes_of_numbers`, over the rows that stay.
        changed: The same over the request's rows, which count as negative if they join.
        old, new: The states before and after the request.

    Returns:
        The error, which is zero if no outlier stays.
    """
    places, first, bulk = outliers_in(sums)
    if not len(places):
        return 0.0
    columns, of = _design_columns(prep, places)
    scale, precision = prep.scaling.scale[columns], new.precision.diagonal()
    own = prep.starts[:, None] + columns
    # The intercept's precision is the sum of all the rows' curvatures.
    curvature = precision[prep.starts, None] / sums[0, :, 0].sum()
    explained = new.prior.precision.diagonal()[own] + curvature * bulk[of] / scale**2
    share = (1 - explained / precision[own]).clip(0)
    moves = (new.precision @ (new.mean - old.mean)) ** 2 / precision
    moves += np.log(old.precision.diagonal() / precision) ** 2 / 4
    squared = share * moves[own]

    if new.higher is None or prep.model.redescending:
        # An outlier's own series fails at once, so the error is of first order if one is among
        # the request's rows.
        found, lowest = outliers_in(sums + changed * (changed[0] > 0))[:2]
        asked = (changed[0][:, found] * _from(lowest)).any(0)
        errors = _WITHOUT_THIRD * squared ** np.where(np.isin(places[of], found[asked]), 0.5, 1)
    else:
        errors = _WITH_THIRD * squared**2
    outlying = (sums[..., places] * _from(first))[..., of]
    errors += (1 - share / _UNFELT).clip(0) * _rise_in_tail(old, new, own, outlying, scale)
    return float(errors.max(initial=0.0))


def _from(first_bin: Positions) -> Bool[np.ndarray, "bin c"]:
    return np.arange(len(EDGES))[:, None] >= first_bin


def _design_columns(prep: Preprocessor, places: Positions) -> tuple[Positions, Positions]:
    """Finds the design columns whose only number is at one of these places, and says at which."""
    schema = prep.schema
    numbers = [term for term in schema.terms if term[1] is None]
    wanted: dict[tuple[Term, ...], int] = {(numbers[place],): i for i, place in enumerate(places)}
    of = np.array([wanted.get(own, -1) for own in numbers_in(schema, schema.indicators)])
    return np.flatnonzero(of >= 0), of[of >= 0]


def _rise_in_tail(
    old: State, new: State, own: _PerPredictor, outlying: Magnitudes, scale: Vector
) -> Float[np.ndarray, "k c"]:
    """Gives the rise in the root of the loss that outliers on their fitting side would feel.

    One predictor must keep its sign. Under a softmax an outlier goes to the class with the largest
    coefficient, or the smallest if it is negative, and that class must keep its lead on each other.
    """
    count, total, squares = outlying
    size = (squares.sum(0) / count.sum(0)) ** 0.5 / scale
    cases: list[tuple[Positions | None, Vector]] = [(None, count.sum(0))]
    if len(own) > 1:
        lean = total / (_ONE_SIGN * (count * squares).clip(np.finfo(float).tiny) ** 0.5)
        winners = (own[(s * old.mean[own]).argmax(0), np.arange(len(size))] for s in (1, -1))
        counts = ((count * (1 + s * lean).clip(0, 1)).sum(0) for s in (1, -1))
        cases = list(zip(winners, counts, strict=True))
    rises = []
    for winner, number in cases:
        before, after = (_lead(state, own, winner) for state in (old, new))
        roots = [_tail_loss(np.sign(before[0]) * m, sd, size) ** 0.5 for m, sd in (before, after)]
        rises.append(number**0.5 * (roots[1] - roots[0]).clip(0))
    return np.max(rises, axis=0)


def _lead(state: State, own: _PerPredictor, winner: Positions | None) -> tuple[Matrix, Matrix]:
    """Gives the mean and standard deviation of each coefficient, less the winning class's."""
    mean, covariance = state.mean[own], state.covariance
    variance = covariance[own, own]
    if winner is not None:
        mean = mean - state.mean[winner]
        variance = variance + covariance[winner, winner] - 2 * covariance[own, winner]
    return mean, variance.clip(np.finfo(float).tiny) ** 0.5


def _tail_loss(lead: Matrix, spread: Matrix, size: Vector) -> Matrix:
    """Gives the expected loss of an outlier that costs nothing while a lead stays positive.

    The loss grows like the predictor on the other side, so its mean is s (phi(z) - z Phi(-z)) for a
    predictor that has the standard deviation s and is z of those from zero. A loss takes a few
    units to bend, so s counts from 2.
    """
    z = lead / spread
    tail = np.exp(-(z**2) / 2) / (2 * np.pi) ** 0.5 - z * scipy.special.ndtr(-z)
    return (size * spread - 2).clip(0) * tail.clip(0)
