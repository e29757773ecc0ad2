"""Erasing rows from a state, so that it matches a fit to the rest, preprocessing included."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from avu.models.base import Higher
from avu.shipped import shipped_calibration
from avu.statistics.expansion import Request
from avu.statistics.sketch import Sketch
from avu.statistics.statistic import Statistic
from avu.stored.draws import Moved, moved_draws, reweighted_draws
from avu.stored.methods import Method, take_step
from avu.stored.state import Frame, State, class_counts
from avu.stored.sums import ColumnSums
from avu.unlearners.weights import Weights
from avu.values.affine import Affine
from avu.values.precision import Array
from avu.values.rows import Rows, request_size


class Downdate(NamedTuple):
    """`state` is None if the method failed."""

    state: State | None
    method: str
    notes: list[str]
    diagnostics: dict[str, float]


def kl_estimate(state: State | None) -> float:
    if state is None:
        return math.inf
    return state.drift.kl(
        shipped_calibration(state.frame.model.name, state.statistic.rung).coherence
    )


def remaining_frame(frame: Frame, erased: Rows) -> Frame:
    """It still has a column for each level that has just lost its last row."""
    counts = zip(frame.class_counts, class_counts(frame.schema, erased), strict=True)
    return replace(
        frame, sums=frame.sums - ColumnSums.of(erased), class_counts=tuple(a - b for a, b in counts)
    )


def downdate(
    state: State, remaining: Frame, terms: Rows, method: Method, own: Weights | None
) -> Downdate:
    """The loss of `terms`, which are in the fit's coordinates, is -log p(D_e | W, D_r)."""
    old, model = state.frame, state.frame.model
    # A column that turns constant no longer meets the data, so its scale is free. Keeping the
    # old one makes the change of prior small. Its coefficient is reset to the prior below.
    change = remaining.scaling.relative_to(old.scaling)
    change.scale[:-1][remaining.flat] = 1.0
    to_new = model.reparametrisation(change)
    request = Request(terms.padded(request_size(len(terms.y))), to_new.pull_back(old.prior))
    # Reweighted draws need no Gaussian, but later requests may.
    reweights = method.name == "importance" and state.draws is not None
    step = take_step(Method("avu") if reweights else method, own, model, state.statistic, request)
    used, notes = (method.name, []) if reweights else (step.method, step.notes)
    if not math.isfinite(step.kl):
        return Downdate(None, used, notes, {})
    statistic, moved = step.statistic, Moved(None, 0.0, {})
    if state.draws is not None:
        moved = (
            reweighted_draws(state, request)
            if reweights
            else moved_draws(state, statistic, request, used)
        )
        if moved.draws is None:
            return Downdate(None, used, notes, moved.diagnostics)
    drift, draws = state.drift.after(step.kl + moved.error, state.statistic, statistic), moved.draws
    if old.settings.standardize:
        to_old = model.reparametrisation(change.inverse())
        statistic = _reset(_mapped(statistic, to_new, to_old), remaining)
        draws = None if draws is None else draws @ to_new.matrix.T + to_new.shift
    renewed = _without_empty_levels(State(remaining, statistic, drift, draws))
    return Downdate(renewed, used, notes, moved.diagnostics)


def _parameters_of(frame: Frame, columns: Array) -> Array:
    """A mask of the parameters that multiply these columns of x."""
    mask = np.zeros(frame.prior.mean.size, bool)
    mask[: frame.model.n_outputs * len(columns)] = np.tile(columns, frame.model.n_outputs)
    return mask


def _each_derivative(statistic: Statistic, transform: Array, mean: Array) -> Statistic:
    higher = statistic.higher
    if isinstance(higher, Sketch):  # the rest of it is whitened, and no change of scale moves it
        higher = higher._replace(fourth_trace=transform(higher.fourth_trace))
    elif higher:
        higher = Higher(*map(transform, higher))
    return replace(statistic, mean=mean, precision=transform(statistic.precision), higher=higher)


def _mapped(statistic: Statistic, to_new: Affine, to_old: Affine) -> Statistic:
    mean = to_new.matrix @ statistic.mean + to_new.shift
    return _each_derivative(statistic, to_old.pull_back_derivative, mean)


def _reset(statistic: Statistic, frame: Frame) -> Statistic:
    """Give the parameters of constant columns their prior, independent of the others."""
    if not frame.flat.any():
        return statistic
    idle = _parameters_of(frame, frame.flat)

    def cleared(derivative: Array) -> Array:
        result, block = np.zeros_like(derivative), np.ix_(*[~idle] * derivative.ndim)
        result[block] = derivative[block]
        return result

    statistic = _each_derivative(statistic, cleared, cleared(statistic.mean))
    return replace(statistic, precision=statistic.precision + frame.prior.precision * idle)


def _without_empty_levels(state: State) -> State:
    """A NumPyro model's parameters are fixed, so there an empty level loses only its name."""
    frame, statistic, draws = state.frame, state.statistic, state.draws
    if all(frame.sums.first[1:-1]):
        return replace(state, statistic=replace(statistic, prior=frame.prior))
    terms = frame.schema.terms
    totals = frame.sums.first[1:-1]
    empty = np.array(
        [False, *(term[1] is not None and not n for term, n in zip(terms, totals, strict=True))]
    )
    if empty.any():
        gone = {terms[i] for i in np.flatnonzero(empty[1:])}
        features = {
            name: levels
            and [
                f" erased {code}" if (name, level) in gone else level  # no cell starts with a space
                for code, level in enumerate(levels)
                if frame.program or (name, level) not in gone
            ]
            for name, levels in frame.schema.features.items()
        }
        frame = replace(frame, schema=replace(frame.schema, features=features))
    if empty.any() and not frame.program:
        kept = ~_parameters_of(state.frame, empty)
        frame = replace(frame, sums=frame.sums.select(~empty))
        sketch = statistic.higher
        statistic = _each_derivative(
            statistic, lambda part: part[np.ix_(*[kept] * part.ndim)], statistic.mean[kept]
        )
        if isinstance(sketch, Sketch):
            statistic = replace(statistic, higher=sketch.select(kept))
        draws = None if draws is None else draws[..., kept]
    return State(frame, replace(statistic, prior=frame.prior), state.drift, draws)
