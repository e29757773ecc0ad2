"""Serving an erasure request: recognise the rows, update, and refit if that is not close enough."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from avu.errors import InputError, ToleranceError
from avu.learners.nuts import CHAINS
from avu.stored.downdate import Downdate, downdate, kl_estimate, remaining_frame
from avu.stored.fitting import Sampling, fit_state
from avu.stored.ledger import Ledger
from avu.stored.methods import Method
from avu.stored.preparing import Prepared
from avu.stored.row_index import DIGEST, NOT_IN_MODEL, checksum, row_digests
from avu.stored.series import changed_terms
from avu.tables.parts import whole
from avu.tables.table import Table
from avu.unlearners.weights import Weights
from avu.values.precision import Array
from avu.values.rows import Rows

# From here on, one draw can give an attacker an advantage of over a fifth.
ADVISE_REFIT_ABOVE = 0.1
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
    method: Method,
    tolerance: float | None,
    retained: Iterable[Table] | None,
    own: Weights | None,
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
    if retained is not None and (method.name == "retrain" or loses_class):
        return refit(ledger, retained, erased, notes)
    remedy = "give the retained rows to refit without it" if loses_class else "a fit needs two"
    remaining.require_fittable("the request would leave", remedy)
    if method.name == "retrain":
        raise InputError("the method 'retrain' needs the retained rows; give them with --retained")

    result = Downdate(state, method.name, [], {})
    if len(table):
        terms = _terms(ledger, erased.rows, retained if neighbours is None else [neighbours], notes)
        result = downdate(state, remaining, terms, method, own)
    estimate = kl_estimate(result.state)
    if result.state is None or (tolerance is not None and estimate > tolerance):
        cause = f"{result.method} gave no valid posterior"
        if result.diagnostics:
            cause += " (Pareto k {pareto_k:.2f}, {effective_draws:.0f} effective draws)".format_map(
                result.diagnostics
            )
        if result.state is not None:
            cause = f"the estimate of {estimate:.3g} nats is past the tolerance of {tolerance:g}"
        if retained is None:
            advice = "Give the remaining rows with --retained to refit"
            raise ToleranceError(f"{cause}; nothing was changed. {advice}")
        return refit(ledger, retained, erased, [*notes, f"refitted, because {cause}"])
    if estimate > ADVISE_REFIT_ABOVE:
        notes.append(f"the estimate of {estimate:.3g} nats is large; refit with `avu refit`")

    rest = ledger.index.checksum - checksum(erased.digests)
    updated = replace(ledger, state=result.state)
    recorded = updated.recorded(result.method, len(table), result.notes + notes, rest)
    return Served(recorded, erased.positions, result.diagnostics)


def _terms(
    ledger: Ledger, erased: Rows, neighbours: Iterable[Table] | None, notes: list[str]
) -> Rows:
    frame = ledger.state.frame
    if frame.model.independent:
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
    if frame.program or not frame.model.independent:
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
