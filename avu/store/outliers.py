"""The error of a request to a Gaussian posterior in whose columns gross outliers stay.

An outlier that stays can hold its coefficient almost alone, and let go after a short step. No
derivative need show that, so the model keeps the sums of its numbers by order of magnitude.
"""

import functools
from collections.abc import Iterable

import numpy as np
from jaxtyping import Bool

from avu.core.arrays import Design, Positions
from avu.core.rows import ABSENT, CHUNK, Rows
from avu.models.linear import Linear
from avu.statistics.magnitudes import EDGES, Magnitudes, Outliers, magnitudes_of, outliers_in
from avu.statistics.slopes import (
    Slopes,
    pull_at_mean,
    rise_in_tail,
    root_of_tail_loss,
    squared_move,
    widest_gap,
)
from avu.statistics.state import State
from avu.store.preprocessor import Preprocessor
from avu.store.snapshot import Snapshot, require_shapes
from avu.store.standardising import numbers_in
from avu.tables.schema import Schema, Term

# Chosen on simulated tables with several outliers, with other seeds than the benchmark's.
_WITHOUT_THIRD, _WITH_THIRD = 12.0, 0.2
# Below this share of a coefficient's precision, the state may not have felt its outliers at all.
_UNFELT = 0.3
# Chosen on simulated tables: the standard deviation of a row's logits from which a softmax's
# cubature no longer resolves its loss, and the KL that is then typical between two solutions.
_UNRESOLVED, _BETWEEN_SOLUTIONS = 8.0, 0.3


def fitted_magnitudes(prep: Preprocessor, state: State, raw: Iterable[Rows]) -> Magnitudes | None:
    """Gives the sums for a state without draws, if a row's curvature can change with its fit."""
    linear = isinstance(getattr(prep.model, "base", prep.model), Linear)
    needed = not (linear or prep.series) and state.draws is None
    return magnitudes_of_numbers(prep, raw) if needed else None


def stored_magnitudes(prep: Preprocessor, arrays: dict[str, np.ndarray]) -> Magnitudes | None:
    """Gives the sums among a file's arrays, or raises `ValueError` if their shape is wrong."""
    if "magnitudes" in arrays:
        require_shapes(arrays, {"magnitudes": (3, len(EDGES), (~prep.schema.indicators).sum())})
    return arrays.get("magnitudes")


def numbers_of(schema: Schema, raw: Rows) -> Design:
    """Gives the encoded columns that are not levels, so no request changes which those are.

    A code is not a quantity, so codes become zeros, as missing cells do.
    """
    quantity = np.ones(raw.x.shape[1], bool)
    codes = (*schema.coded, *(term.factor for term in schema.groups))
    quantity[[schema.spans[name][0] for name in codes]] = False
    x = raw.x[:, ~schema.indicators]
    return np.where(quantity[~schema.indicators] & (x != ABSENT), x, 0.0)


def magnitudes_of_numbers(prep: Preprocessor, raw: Iterable[Rows]) -> Magnitudes:
    """Sums the rows' `numbers_of` by order of magnitude, in pieces that stay in the cache."""
    pieces = (piece for rows in raw for piece in rows.pieces(CHUNK))
    sums = (magnitudes_of(rows._replace(x=numbers_of(prep.schema, rows))) for rows in pieces)
    return functools.reduce(np.add, sums)


def error_among_outliers(
    prep: Preprocessor, sums: Magnitudes, changed: Magnitudes, old: State, new: State
) -> float:
    """Estimates what a regression's outliers add to a step's error, as the square root of a KL.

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
    outlying = sums[..., places] * _from(first)
    for j, own_places in enumerate(own.T):
        block, unit = np.ix_(own_places, own_places), scale[j]
        before, after = (
            Slopes.of_coefficients(state.mean[own_places] / unit, state.covariance[block] / unit**2)
            for state in (old, new)
        )
        rise = rise_in_tail(before, after, outlying[..., of[j]])
        # A single coefficient is the rival of its own zero, and the zero of it.
        errors[:, j] += (1 - share[:, j] / _UNFELT).clip(0) * (rise if len(own) > 1 else rise.max())
    return float(errors.max(initial=0.0))


def ambiguity_of_fit(prep: Preprocessor, sums: Magnitudes, state: State) -> float:
    """Estimates how far apart the solutions of a softmax's fit are, as the square root of a KL.

    If the cubature does not resolve an outlier's loss, the equations of the fit can have several
    solutions. A request follows the one that the model is in, and a refit may find another.

    Args:
        prep, state: The model before the request.
        sums: From `magnitudes_of_numbers`, over the rows that stay.
    """
    if len(prep.starts) == 1:
        return 0.0
    places, first, _ = outliers_in(sums)
    for column, i in zip(*_design_columns(prep, places), strict=True):
        own, unit = prep.starts + column, prep.scaling.scale[column]
        slopes = Slopes(state.mean[own] / unit, state.covariance[np.ix_(own, own)] / unit**2)
        if widest_gap(slopes, sums[..., places[i]] * _from(first)[:, i]) > _UNRESOLVED:
            return _BETWEEN_SOLUTIONS**0.5
    return 0.0


def error_of_slopes(sums: Magnitudes, old: Snapshot, new: Snapshot) -> float:
    """Estimates the same as `error_among_outliers` for a mixed model or a NumPyro model.

    Neither shows what share of a slope's precision the outliers supply. So the error allows both
    for their supplying all of it, and for their not being felt at all.

    Args:
        sums: From `magnitudes_of_numbers`, over the rows that stay.
        old, new: The model before and after the request.
    """
    found, errors = outliers_in(sums), [0.0]
    if not len(found.columns):
        return 0.0
    outlying = sums[..., found.columns] * _from(found.first_bin)
    if old.preprocessor.program:
        centre, scale = old.preprocessor.moments
        target = centre[-1], scale[-1]
        before, after = (_slopes_of_program(own, found, sums, target) for own in (old, new))
    else:
        before, after = (_fixed_slopes(own, found) for own in (old, new))
    measure = root_of_tail_loss if old.preprocessor.program else pull_at_mean
    for key in before.keys() & after.keys():
        move = before[key], after[key], outlying[..., key[0]]
        squared = squared_move(*move)
        held = _WITHOUT_THIRD * squared if new.state.higher is None else _WITH_THIRD * squared**2
        errors.append(held + float(rise_in_tail(*move, measure).max()))
    return max(errors)


def _fixed_slopes(snapshot: Snapshot, found: Outliers) -> dict[tuple[int, str], Slopes]:
    """Gives the fixed effects of the outliers' columns, by their place in `found` and name."""
    q = snapshot.posterior
    return {
        (i, q.names[j]): Slopes.of_coefficients(q.mean[[j]], q.covariance[np.ix_([j], [j])])
        for j, i in zip(*_design_columns(snapshot.preprocessor, found.columns), strict=True)
    }


def _slopes_of_program(
    snapshot: Snapshot, found: Outliers, sums: Magnitudes, target: tuple[float, float]
) -> dict[tuple[int, str], Slopes]:
    """Gives the slopes at a row of common values, over one standard deviation of the others."""
    from avu.models.numpyro_slopes import outcome_slopes  # NumPyro is slow to import

    prep, state = snapshot.preprocessor, snapshot.state
    assert prep.program
    layout, numbers = prep.program.layout, np.flatnonzero(~prep.schema.indicators)
    count, total, _ = np.take_along_axis(sums, sums[0].argmax(0)[None, None], 1)[:, 0]
    row = np.array(layout.synthetic_row())[0, :-1]
    whole = np.isin(numbers, [part.start for part in layout.inputs if part.kind != "real"])
    row[numbers] = np.where(whole, (total / count).round(), total / count)
    for column, (code, _) in layout.spans.items():
        row[column : column + 1] = code
    slopes = {}
    for i, place in enumerate(found.columns):
        if numbers[place] in layout.spans:  # whole numbers that the function reads as codes
            continue
        sd = (found.bulk[i] / sums[0, :, place].sum()) ** 0.5 or 1.0
        size = np.ceil(sd) if whole[place] else sd
        step = size * (np.arange(len(row)) == numbers[place])
        mean, gradient = outcome_slopes(prep.program, state.mean, row, step, target)
        slopes[i, ""] = Slopes(mean / size, gradient @ state.covariance @ gradient.T / size**2)
    return slopes


def _from(first_bin: Positions) -> Bool[np.ndarray, "bin c"]:
    return np.arange(len(EDGES))[:, None] >= first_bin


def _design_columns(prep: Preprocessor, places: Positions) -> tuple[Positions, Positions]:
    """Finds the design columns whose only number is at one of these places, and says at which."""
    schema = prep.schema
    numbers = [term for term in schema.terms if term[1] is None]
    wanted: dict[tuple[Term, ...], int] = {(numbers[place],): i for i, place in enumerate(places)}
    of = np.array([wanted.get(own, -1) for own in numbers_in(schema, schema.indicators)])
    return np.flatnonzero(of >= 0), of[of >= 0]
