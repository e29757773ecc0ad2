"""Serving a request: recognise the rows, update, and refit if that is not close enough."""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from avu import functional as F
from avu.core.arrays import Array, Status
from avu.core.rows import Affine, Rows, request_size
from avu.errors import InputError, ToleranceError
from avu.fitted.draws import Moved, moved_draws, reweighted_draws
from avu.fitted.fitting import Prepared, Sampling, fit_state
from avu.fitted.frame import ColumnSums, Frame, Snapshot, class_counts
from avu.fitted.ledger import Ledger
from avu.fitted.row_index import DIGEST, NOT_IN_MODEL, checksum, id_digest, row_digests
from avu.learners.nuts import CHAINS
from avu.tables.table import Table, whole
from avu.unlearners.estimate import growth
from avu.unlearners.expansion import Request
from avu.unlearners.policy import Policy, advice
from avu.unlearners.state import State

_UNKNOWN_LEVEL = f"is not a level that the model has, so this row is {NOT_IN_MODEL}"


class Recognised(NamedTuple):
    rows: Rows
    digests: Array
    positions: Array


class Served(NamedTuple):
    """The next ledger. Its index still holds the rows at `to_remove`, until it is committed."""

    ledger: Ledger
    to_remove: Array
    diagnostics: Mapping[str, float] = {}


def recognise(ledger: Ledger, table: Table) -> Recognised:
    frame = ledger.state.frame
    rows = frame.schema.encode(table, frame.model, _UNKNOWN_LEVEL)
    digests = row_digests(ledger.key, frame.schema, table, rows)
    return Recognised(rows, digests, ledger.index.locate(digests, table, frame.schema.ids(table)))


def recognise_request(ledger: Ledger, table: Table) -> Recognised:
    try:
        gap = ledger.state.frame.schema.first_gap(table)
    except InputError as error:
        raise InputError(
            f"{error}. A request needs whole rows, since the model keeps no copy of them"
        ) from error
    if gap:
        raise InputError(
            f"{gap}: the value is missing, so this row is {NOT_IN_MODEL}; "
            "leave it out of the request"
        )
    return recognise(ledger, table)


def require_retained(ledger: Ledger, parts: Iterable[Table], erased: Recognised | None) -> None:
    """The table must be exactly the rows that stay, or a refit would be of some other data."""
    leaving = erased.digests if erased else np.zeros(0, DIGEST)
    digests = np.concatenate([leaving, *(recognise(ledger, table).digests for table in parts)])
    digests.sort()
    if not np.array_equal(digests, ledger.index.digests):
        raise InputError(
            "the retained table must hold exactly the "
            f"{ledger.state.frame.sums.n_rows - len(leaving)} rows that "
            f"stay in the model; it has {len(digests) - len(leaving)}, "
            "and lacks some or includes erased ones"
        )


def retained_rows(ledger: Ledger, table: Table) -> Rows:
    frame = ledger.state.frame
    table = frame.schema.complete_rows(table)
    require_retained(ledger, [table], None)
    return frame.schema.encode(table, frame.model)


def serve(
    ledger: Ledger,
    table: Table,
    policy: Policy,
    tolerance: float | None,
    retained: Iterable[Table] | None,
    neighbours: Table | None = None,
) -> Served:
    """Changes nothing."""
    state, notes = ledger.state, []
    erased = recognise_request(ledger, table)
    others = state.frame.schema.id and ledger.index.others_with_same_id(erased.positions)
    if others:
        notes.append(f"{others} other rows with the same IDs are still in the model")

    remaining = remaining_frame(state.frame, erased.rows)
    counts = remaining.class_counts
    loses_class = 0 in counts and np.count_nonzero(counts) > 1 and not remaining.program
    if retained is not None and (policy.refits or loses_class):
        return refit(ledger, retained, erased, notes)
    remedy = "give the retained rows to refit without it" if loses_class else "a fit needs two"
    remaining.require_fittable("the request would leave", remedy)

    result = Downdate(state, policy.name, [], {})
    if len(table) or policy.refits:
        terms = _terms(ledger, erased.rows, retained if neighbours is None else [neighbours], notes)
        result = downdate(state, remaining, terms, policy)
    estimate = result.state.kl_estimate if result.state else math.inf
    if result.state is None or (tolerance is not None and estimate > tolerance):
        cause = f"{result.method} gave no valid posterior"
        if result.diagnostics:
            cause += " (Pareto k {pareto_k:.2f}, {effective_draws:.0f} effective draws)".format_map(
                result.diagnostics
            )
        if result.state is not None:
            cause = f"the estimate of {estimate:.3g} nats is past the tolerance of {tolerance:g}"
        if retained is None:
            remedy = "Give the remaining rows with --retained to refit"
            raise ToleranceError(f"{cause}; nothing was changed. {remedy}")
        return refit(ledger, retained, erased, [*notes, f"refitted, because {cause}"])
    notes += advice(estimate)

    rest = ledger.index.checksum - checksum(erased.digests)
    updated = replace(ledger, state=result.state)
    recorded = updated.recorded(result.method, len(table), result.notes + notes, rest)
    return Served(recorded, erased.positions, result.diagnostics)


def _terms(
    ledger: Ledger, erased: Rows, neighbours: Iterable[Table] | None, notes: list[str]
) -> Rows:
    frame = ledger.state.frame
    if not frame.series:
        return frame.scaled(erased)
    offered = (
        None
        if neighbours is None
        else recognise(ledger, frame.schema.complete_rows(whole(neighbours))).rows
    )
    terms, note = changed_terms(ledger, erased, offered)
    notes.append(note)
    return terms


def refit(
    ledger: Ledger, retained: Iterable[Table], erased: Recognised | None, notes: list[str]
) -> Served:
    """A full fit to the rows that stay. It renews the statistic and resets the estimate."""
    frame, draws = ledger.state.frame, ledger.state.draws
    if frame.program or frame.series:
        retained = [whole(retained)]
    schema, parts = frame.schema, frame.schema.complete_parts(retained)
    require_retained(ledger, parts, erased)
    if not frame.program:
        schema = schema.with_levels_of(parts, frame.model)
    prepared = Prepared.of(frame.settings, schema, parts, frame.model)
    index = prepared.indexed(ledger.key)
    per_chain = 0 if draws is None else draws[..., 0].size // CHAINS
    state = fit_state(prepared.frame, prepared.raw, Sampling(per_chain))
    renewed = replace(ledger, state=state, index=index)
    count = len(erased.positions) if erased else 0
    return Served(renewed.recorded("retrain", count, notes, index.checksum), np.zeros(0, int))


class Downdate(NamedTuple):
    """`state` is None if the method failed."""

    state: Snapshot | None
    method: str
    notes: list[str]
    diagnostics: dict[str, float]


def remaining_frame(frame: Frame, erased: Rows) -> Frame:
    """It still has a column for each level that has just lost its last row."""
    counts = zip(frame.class_counts, class_counts(frame.schema, erased), strict=True)
    return replace(
        frame, sums=frame.sums - ColumnSums.of(erased), class_counts=tuple(a - b for a, b in counts)
    )


def downdate(state: Snapshot, remaining: Frame, terms: Rows, policy: Policy) -> Downdate:
    """The loss of `terms`, which are in the fit's coordinates, is -log p(D_e | W, D_r)."""
    old, model = state.frame, state.frame.model
    # A column that turns constant no longer meets the data, so its scale is free. Keeping the
    # old one makes the change of prior small. Its coefficient is reset to the prior below.
    change = remaining.scaling.relative_to(old.scaling)
    change.scale[:-1][remaining.flat] = 1.0
    to_new = model.reparametrisation(change)
    request = Request(terms.padded(request_size(len(terms.y))), to_new.pull_back(old.prior))
    beside = None if state.draws is None else policy.reweighting()
    before, moved = state.statistic, Moved(None, 0.0, {})
    statistic, info = F.unlearn(
        model, before, request.rows, unlearner=beside or policy, prior=request.prior
    )
    used = policy.serving(model, before, 0 if beside else info.fallback).name
    notes = [] if beside else policy.notes(model, before, info.fallback)
    if info.status != Status.OK or not math.isfinite(info.kl_estimate):
        return Downdate(None, used, notes, {})
    if beside:
        moved = reweighted_draws(state, request)
        assert before.drift is not None
        drift = before.drift.after(info.step_kl_estimate + moved.error, growth(before, statistic))
        statistic = replace(statistic, drift=drift)
    elif state.draws is not None:
        moved = moved_draws(
            state, statistic, request, policy.draw_map(model, before, info.fallback)
        )
    if (draws := moved.draws) is None and state.draws is not None:
        return Downdate(None, used, notes, moved.diagnostics)
    if old.settings.standardize:
        to_old = model.reparametrisation(change.inverse())
        statistic = _reset(_mapped(statistic, to_new, to_old), remaining)
        draws = None if draws is None else draws @ to_new.matrix.T + to_new.shift
    renewed = _without_empty_levels(Snapshot(remaining, statistic, draws))
    return Downdate(renewed, used, notes, moved.diagnostics)


def _parameters_of(frame: Frame, columns: Array) -> Array:
    """A mask of the parameters that multiply these columns of x."""
    mask = np.zeros(frame.prior.mean.size, bool)
    mask[: frame.model.n_outputs * len(columns)] = np.tile(columns, frame.model.n_outputs)
    return mask


def _each_derivative(statistic: State, transform: Array, mean: Array) -> State:
    higher = statistic.higher and statistic.higher.transformed(transform)
    return replace(statistic, mean=mean, precision=transform(statistic.precision), higher=higher)


def _mapped(statistic: State, to_new: Affine, to_old: Affine) -> State:
    mean = to_new.matrix @ statistic.mean + to_new.shift
    return _each_derivative(statistic, to_old.pull_back_derivative, mean)


def _reset(statistic: State, frame: Frame) -> State:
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


def _without_empty_levels(state: Snapshot) -> Snapshot:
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
        statistic = replace(
            statistic,
            mean=statistic.mean[kept],
            precision=statistic.precision[np.ix_(kept, kept)],
            higher=statistic.higher and statistic.higher.select(kept),
        )
        draws = None if draws is None else draws[..., kept]
    return Snapshot(frame, replace(statistic, prior=frame.prior), draws)


def changed_terms(ledger: Ledger, erased: Rows, neighbours: Rows | None) -> tuple[Rows, str]:
    """Weighted terms whose loss sums to -log p(D_e | W, D_r), and a note of the rows read."""
    frame = ledger.state.frame
    model = frame.series
    assert model is not None

    @functools.cache
    def present(time: int) -> bool:
        return ledger.index.holds_id(id_digest(ledger.key, str(time).encode()))

    leaving = model.series(frame.scaling.apply(erased), erased)
    offered = model.series(frame.scaling.apply(neighbours), neighbours) if neighbours else {}
    affected = model.affected(leaving, present)
    needed = set(affected)
    for time in (*leaving, *affected):
        needed.update(model.history(time, present))
    for time in affected:
        needed.update(model.history(time, lambda step: step not in leaving and present(step)))
    needed -= set(leaving)
    if absent := sorted(needed - set(offered)):
        listed = ", ".join(map(str, absent[:40])) + (" and more" if len(absent) > 40 else "")
        raise InputError(
            f"rows of a series depend on one another, so this request needs the rows with "
            f"{frame.schema.id} {listed}; give them with --neighbours. Nothing was changed"
        )
    after = {time: offered[time] for time in needed}
    before = after | leaving
    terms = model.terms(
        [(time, before) for time in (*leaving, *affected)] + [(time, after) for time in affected]
    )
    terms.weight[len(leaving) + len(affected) :] = -1.0
    return terms, f"read {len(needed)} neighbouring rows, which stay in the model"
