"""The error of a request to a Gaussian posterior in whose columns gross outliers stay.

An outlier that stays can hold its coefficient almost alone, and let go after a short step. No
derivative need show that, so a regression keeps the sums of its numbers by order of magnitude.
"""

from collections.abc import Iterable

import numpy as np

from avu.core.rows import Rows
from avu.models.linear import Linear
from avu.statistics.magnitudes import Magnitudes, magnitudes_of, outliers_in
from avu.statistics.state import State
from avu.store.preprocessor import Preprocessor
from avu.store.standardising import numbers_in
from avu.tables.schema import Term

# Chosen on simulated tables with several outliers, with other seeds than the benchmark's.
_OF_SQUARE, _OF_FOURTH_POWER = 12.0, 1 / 16


def needs_magnitudes(prep: Preprocessor, state: State) -> bool:
    """Says whether this is a regression in which a row's curvature changes with its predictor."""
    structured = prep.program or prep.series or prep.schema.groups
    return not (structured or isinstance(prep.model, Linear)) and state.draws is None


def magnitudes_of_numbers(prep: Preprocessor, raw: Iterable[Rows]) -> Magnitudes:
    """Sums the encoded columns that are not levels, so no request changes which those are."""
    numbers = ~prep.schema.indicators
    return np.sum([magnitudes_of(rows._replace(x=rows.x[:, numbers])) for rows in raw], axis=0)


def error_among_outliers(prep: Preprocessor, sums: Magnitudes, old: State, new: State) -> float:
    """Estimates what the outliers that stay add to a step's error, as the square root of a KL.

    It grows with the squared move of their coefficient, in its mean and its log scale, times the
    share of its precision that the other rows cannot account for. An ordinary row hardly moves such
    a coefficient. A third derivative follows it much further, unless the loss is redescending, when
    a refit may give the outliers up and land in another optimum.

    Args:
        prep: The coordinates of both states.
        sums: From `magnitudes_of_numbers`, over the rows that stay.
        old, new: The states before and after the request.

    Returns:
        The error, which is zero if no outlier stays.
    """
    places, _, bulks = outliers_in(sums, np.zeros(sums.shape[-1]))
    if not len(places):
        return 0.0
    schema, model, precision = prep.schema, prep.model, new.precision.diagonal()
    numbers = [term for term in schema.terms if term[1] is None]
    bulk_of: dict[tuple[Term, ...], float] = {
        (numbers[place],): bulk for place, bulk in zip(places, bulks, strict=True)
    }
    bulk = np.array([bulk_of.get(own, np.inf) for own in numbers_in(schema, schema.indicators)])
    # The intercept's precision is the sum of all the rows' curvatures.
    curvature = precision[prep.starts] / sums[0, :, 0].sum()
    of_bulk = np.outer(curvature, bulk / prep.scaling.scale[:-1] ** 2).ravel()
    own = slice(len(of_bulk))
    share = (1 - (new.prior.precision.diagonal()[own] + of_bulk) / precision[own]).clip(0)
    moves = (new.precision @ (new.mean - old.mean)) ** 2 / precision
    moves += np.log(old.precision.diagonal() / precision) ** 2 / 4
    squared = float((share * moves[own]).max())
    if new.higher is None or model.redescending:
        return _OF_SQUARE * squared
    return _OF_FOURTH_POWER * squared**2
