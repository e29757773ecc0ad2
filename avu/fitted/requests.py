"""Serving a request: recognise the rows, downdate, and refit if that is not close enough."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from avu.core.arrays import Positions, Status
from avu.core.rows import Rows, request_size
from avu.errors import InputError, ToleranceError
from avu.fitted.at_mode import AtMode, Choice
from avu.fitted.coordinates import Change
from avu.fitted.fitting import Prepared, Sampling, in_parts, resident
from avu.fitted.frame import Frame, Snapshot
from avu.fitted.ledger import Ledger
from avu.fitted.moving import Deletion
from avu.fitted.row_index import DIGEST, NOT_IN_MODEL, Digests, checksum, id_digest, row_digests
from avu.tables.table import Table, each_part, whole
from avu.unlearners.expansion import Request
from avu.unlearners.policy import Policy, advice
from avu.unlearners.unlearner import Unchanged

_UNKNOWN_LEVEL = f"is not a level that the model has, so this row is {NOT_IN_MODEL}"


class Recognised(NamedTuple):
    """Rows in raw units, with their hashes and their places in the index."""

    rows: Rows
    digests: Digests
    positions: Positions


class Served(NamedTuple):
    """The next ledger. Its index still holds the rows at `to_remove`, until it is committed."""

    ledger: Ledger
    to_remove: Positions
    diagnostics: Mapping[str, float] = {}


class Downdate(NamedTuple):
    """`state` is None if the method failed."""

    state: Snapshot | AtMode | None
    method: str
    notes: Sequence[str] = ()
    diagnostics: Mapping[str, float] = {}


def serve(
    ledger: Ledger,
    table: Table,
    policy: Policy | Choice,
    tolerance: float | None,
    retained: Iterable[Table] | None,
    neighbours: Table | None = None,
) -> Served:
    """What the ledger would be without the rows of `table`. It changes nothing."""
    frame, erased, notes = ledger.state.frame, recognise_request(ledger, table), []
    if frame.schema.id and (others := ledger.index.others_with_same_id(erased.positions)):
        notes.append(f"{others} other rows with the same IDs are still in the model")

    remaining = frame.without(erased.rows)
    counts = remaining.class_counts
    loses_class = 0 in counts and np.count_nonzero(counts) > 1 and not remaining.program
    if retained is not None and (policy.refits or loses_class):
        return refit(ledger, retained, erased, notes)
    remedy = "give the retained rows to refit without it" if loses_class else "a fit needs two"
    remaining.require_fittable("the request would leave", remedy)

    if isinstance(policy, Choice):
        return _serve_at_mode(ledger, erased, remaining, policy, tolerance, retained, notes)
    assert isinstance(ledger.state, Snapshot)
    if not (len(table) or policy.refits):
        result = Downdate(ledger.state, policy.name)
    elif frame.series:
        offered = _offered(ledger, retained if neighbours is None else [neighbours])
        terms, note = changed_terms(ledger, erased.rows, offered)
        notes.append(note)
        result = downdate(ledger.state, remaining, terms, policy)
    else:
        result = downdate(ledger.state, remaining, frame.scaled(erased.rows), policy)

    if result.state is None or (tolerance is not None and result.state.kl_estimate > tolerance):
        cause = _shortfall(result, tolerance)
        if retained is None:
            remedy = "Give the remaining rows with --retained to refit"
            raise ToleranceError(f"{cause}; nothing was changed. {remedy}")
        return refit(ledger, retained, erased, [*notes, f"refitted, because {cause}"])

    return _served(ledger, erased, result, [*notes, *advice(result.state.kl_estimate)])


def _serve_at_mode(
    ledger: Ledger,
    erased: Recognised,
    remaining: Frame,
    choice: Choice,
    tolerance: float | None,
    retained: Iterable[Table] | None,
    notes: list[str],
) -> Served:
    """Where a Gaussian is refitted, a mode is polished."""
    assert isinstance(ledger.state, AtMode)
    if choice.reads_retained and retained is None:
        raise InputError(
            f"the method {choice.name!r} needs the retained rows; give them with --retained"
        )
    state = (
        ledger.state.without(remaining, erased.rows, choice) if len(erased.rows.y) else ledger.state
    )
    result = Downdate(state, choice.name)
    short = state is None or tolerance is not None and state.kl_estimate > tolerance
    if retained is None and short:
        remedy = "Give the remaining rows with --retained to polish"
        raise ToleranceError(f"{_shortfall(result, tolerance)}; nothing was changed. {remedy}")
    if state is None:
        assert retained is not None
        return refit(ledger, retained, erased, [*notes, "refitted, because the update failed"])
    if retained is not None and (short or state.unproved or choice.reads_retained):
        parts = ledger.state.frame.schema.complete_parts(retained)
        raw, kept = require_retained(ledger, parts, erased), state.frame.schema.terms
        if len(kept) < len(terms := remaining.schema.terms):  # a level has gone
            columns = [True, *map(set(kept).__contains__, terms)]
            raw = each_part(lambda rows: rows._replace(x=rows.x[:, columns]), raw)
            erased = erased._replace(rows=erased.rows._replace(x=erased.rows.x[:, columns]))
        if choice.name == "certified_removal":
            state, figures = state.removed(erased.rows, raw)
            notes.append("certified_removal read the retained rows")
            short = tolerance is not None and state.kl_estimate > tolerance
            result = Downdate(state, choice.name, (), figures)
        if short or choice.name != "certified_removal":
            state, figures = state.polished(raw, tolerance)
            result = Downdate(state, "polish", (), figures)
    result = result._replace(diagnostics={**result.diagnostics, **state.diagnostics})
    return _served(ledger, erased, result, notes + state.advice(bool(advice(state.kl_estimate))))


def _served(ledger: Ledger, erased: Recognised, result: Downdate, notes: list[str]) -> Served:
    assert result.state is not None
    rest, count = ledger.index.checksum - checksum(erased.digests), len(erased.positions)
    after = replace(ledger, state=result.state)
    recorded = after.recorded(result.method, count, [*result.notes, *notes], rest)
    return Served(recorded, erased.positions, result.diagnostics)


def downdate(state: Snapshot, remaining: Frame, terms: Rows, policy: Policy) -> Downdate:
    """Update the Gaussian, take any draws along, and change to the coordinates of `remaining`.

    The loss of `terms`, which are in the fit's coordinates, is -log p(D_e | W, D_r).
    """
    frame, model, before = state.frame, state.frame.model, state.statistic
    change = Change.between(frame, remaining)
    request = Request(terms.padded(request_size(len(terms.y))), change.refit_prior)
    # Where draws are reweighted, another policy serves the Gaussian that is kept beside them.
    beside = None if state.draws is None else policy.reweighting()
    after, info, name, notes = (beside or policy).served(
        model, before, request, remaining.empty_groups
    )
    usable = info.status == Status.OK and math.isfinite(info.kl_estimate)
    if state.draws is None:
        return Downdate(change.carry(Snapshot(frame, after)) if usable else None, name, notes)

    deletion = Deletion(state, request, remaining.empty_groups & ~frame.empty_groups)
    if beside:
        name, notes = policy.name, policy.doubts(model, before, request.rows.weight)
    if usable and not beside:
        draw_map = policy.draw_map(model, before, info.fallback)
        outcome = deletion.moved(after, draw_map, may_reweight=policy.name == "avu")
    elif usable:
        outcome = deletion.reweighted(after, info.step_kl_estimate)
    elif beside or policy.name == "avu":  # the weights need no Gaussian, so the old one stays
        after = jax.device_get(Unchanged().unlearn(model, before, request)[0])
        name, outcome = "importance", deletion.reweighted(after, 0.0)
    else:
        return Downdate(None, name)
    new, notes = outcome.state and change.carry(outcome.state), [*notes, *outcome.notes]
    return Downdate(new, outcome.method or name, notes, outcome.diagnostics)


def _shortfall(result: Downdate, tolerance: float | None) -> str:
    if result.state is not None:
        estimate = result.state.kl_estimate
        return f"the estimate of {estimate:.3g} nats is past the tolerance of {tolerance:g}"
    figures = " (Pareto k {pareto_k:.2f}, {effective_draws:.0f} effective draws)"
    details = figures.format_map(result.diagnostics) if result.diagnostics else ""
    return f"{result.method} gave no valid posterior{details}"


def refit(
    ledger: Ledger, retained: Iterable[Table], erased: Recognised | None, notes: list[str]
) -> Served:
    """A full fit to the rows that stay. It renews the statistic and resets the estimate."""
    frame = ledger.state.frame
    if frame.program or frame.series:
        retained = [whole(retained)]
    parts = frame.schema.complete_parts(retained)
    require_retained(ledger, parts, erased)
    schema = frame.schema if frame.program else frame.schema.with_levels_of(parts, frame.model)
    prepared = Prepared.of(frame.settings, schema, parts, frame.model)
    index = prepared.indexed(ledger.key)
    per_chain = 0 if isinstance(ledger.state, AtMode) else ledger.state.draws_per_chain
    state = prepared.fitted(Sampling(per_chain))
    renewed = replace(ledger, state=state, index=index)
    count = len(erased.positions) if erased else 0
    return Served(renewed.recorded("retrain", count, notes, index.checksum), np.zeros(0, int))


def recognise(ledger: Ledger, table: Table, rows: Rows | None = None) -> Recognised:
    frame = ledger.state.frame
    rows = rows or frame.schema.encode(table, frame.model, _UNKNOWN_LEVEL)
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


def require_retained(
    ledger: Ledger, parts: Iterable[Table], erased: Recognised | None
) -> Iterable[Rows]:
    """The table must be exactly the rows that stay, or a refit would be of some other data."""
    frame = ledger.state.frame
    leaving, parts = (
        erased.digests if erased else np.zeros(0, DIGEST),
        in_parts(parts, frame.schema),
    )
    raw = each_part(lambda table: frame.schema.encode(table, frame.model, _UNKNOWN_LEVEL), parts)
    raw = resident(raw, frame.sums.n_rows * frame.n_columns) if frame.settings.at_mode else raw
    each = (recognise(ledger, *part).digests for part in zip(parts, raw, strict=True))
    digests = np.concatenate([leaving, *each])
    digests.sort()
    if not np.array_equal(digests, ledger.index.digests):
        staying, given = ledger.state.frame.sums.n_rows - len(leaving), len(digests) - len(leaving)
        raise InputError(
            f"the retained table must hold exactly the {staying} rows that stay in the model; "
            f"it has {given}, and lacks some or includes erased ones"
        )
    return raw


def retained_rows(ledger: Ledger, parts: Iterable[Table]) -> Iterable[Rows]:
    return require_retained(ledger, ledger.state.frame.schema.complete_parts(parts), None)


def _offered(ledger: Ledger, neighbours: Iterable[Table] | None) -> Rows | None:
    if neighbours is None:
        return None
    return recognise(ledger, ledger.state.frame.schema.complete_rows(whole(neighbours))).rows


def changed_terms(ledger: Ledger, erased: Rows, neighbours: Rows | None) -> tuple[Rows, str]:
    """A series' terms, whose weighted loss is -log p(D_e | W, D_r), and a note of the rows read."""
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
    removed = [(time, before) for time in (*leaving, *affected)]
    terms = model.terms(removed + [(time, after) for time in affected])
    terms.weight[len(removed) :] = -1.0
    return terms, f"read {len(needed)} neighbouring rows, which stay in the model"
