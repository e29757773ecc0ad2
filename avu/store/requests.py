"""Serving a request: rows become arrays, pass through one update, and come back as a transaction.

Rows that join take the same way as rows that leave, with the opposite sign.
"""

import math
from dataclasses import replace

import numpy as np

from avu import functional as F
from avu.core.arrays import Status
from avu.core.errors import InputError
from avu.core.noise import Secret
from avu.core.rows import Rows
from avu.store.escalation import REFIT_WHOLE_TABLE, Candidate, Tolerance, escalate
from avu.store.fitting import encode_new_rows
from avu.store.group_requests import changed_groups
from avu.store.grouping import MixedPreprocessor
from avu.store.ledger import Ledger
from avu.store.preprocessor import Preprocessor
from avu.store.recognition import Recognised
from avu.store.refitting import refit
from avu.store.row_index import row_digests
from avu.store.series import changed_terms
from avu.store.snapshot import Snapshot
from avu.store.transaction import Transaction
from avu.tables.expressions import without_reference
from avu.tables.table import Table
from avu.unlearners.masking import with_secret_heading
from avu.unlearners.methods import RETRAIN, Method
from avu.unlearners.unlearner import Account


def erase(
    ledger: Ledger,
    erased: Recognised,
    method: Method,
    tolerance: Tolerance,
    neighbours: Table | None = None,
) -> Transaction:
    """Works out what a model would be without some of its rows. It changes nothing.

    Args:
        ledger: The model.
        erased: The rows, which have been found in it.
        method: What serves the request.
        tolerance: What is accepted, and where the rows that stay are.
        neighbours: For an autoregression, the rows around the erased ones.

    Returns:
        The change to make.
    """
    prep, notes, n_erased = ledger.preprocessor, [], len(erased.positions)
    if prep.schema.id and (others := ledger.index.others_with_same_id(erased.positions)):
        notes.append(f"{others} other rows with the same IDs are still in the model")
    after, lost = prep.without(erased.rows), dict[str, tuple[str, ...]]()
    for name, level in after.empty_levels:
        name = without_reference(name)  # the log would keep the name of that level
        lost[name] = (*lost.get(name, ()), str(level))
    if lost:  # which column would say something of the rows, so only the caller's receipt has that
        notes.append("a category went with its last row")

    loses_class = after.needs_refit
    if method.reads_retained or loses_class:
        tolerance = replace(tolerance, retained=tolerance.remaining(ledger, erased))
    if (method.name == RETRAIN or loses_class) and tolerance.retained is not None:
        done = refit(ledger, tolerance.retained, erased)
    else:
        remedy = "give the retained rows to refit without it" if loses_class else "a fit needs two"
        after.require_fittable("the request would leave", remedy)
        if method.reads_retained and tolerance.retained is None:
            raise InputError(
                f"the method {method.name!r} needs the retained rows; give them with --retained"
            )
        rows, n_terms = erased.rows, n_erased
        if isinstance(after, MixedPreprocessor) and n_erased:
            source = tolerance.source if tolerance.retained is None else tolerance.retained
            rows, n_terms, read = changed_groups(ledger, rows, erased, source)
            after, notes = after.regrouped(rows), notes + read
        if prep.series and n_erased:
            near = tolerance.retained if neighbours is None else [neighbours]
            rows, note = changed_terms(ledger, rows, near)
            notes.append(note)
        candidate = _updated(ledger.snapshot, after, rows, method)
        if prep.program and n_erased and not candidate.shortfall(tolerance):
            from avu.store.group_codes import with_compact_codes  # NumPyro is slow to import

            candidate = with_compact_codes(candidate, rows)
        candidate = candidate.masked(n_terms, ledger.snapshot.stand_out(erased.rows))
        done = escalate(ledger, candidate, method, tolerance, erased)
    facts = {"n_erased": n_erased, "n_skipped": len(erased.skipped)}
    unlogged = {"skipped": tuple(erased.skipped), "lost_levels": lost}
    return done._replace(notes=[*notes, *done.notes], facts={**done.facts, **facts, **unlogged})


def add(ledger: Ledger, table: Table, method: Method, tolerance: Tolerance) -> Transaction:
    """Works out what a model would be with the rows of `table`. The rest is as for `erase`."""
    if ledger.preprocessor.series:
        raise InputError(
            f"the rows of a series depend on one another; to add some, {REFIT_WHOLE_TABLE}"
        )
    if method.reads_retained:
        raise InputError(f"the method {method.name!r} needs all the rows, so {REFIT_WHOLE_TABLE}")
    schema, complete, raw = encode_new_rows(ledger.snapshot, table)
    digests, notes = row_digests(ledger.key, schema, complete, raw), []
    if (ids := schema.ids(complete)) is not None:
        if len(held := np.flatnonzero(ledger.index.locate(digests) >= 0)):
            raise InputError(
                f"{len(held)} of the rows are in the model already, the first "
                f"{complete.where(held[0])} (ID {ids[held[0]]!r}); nothing was changed. "
                "If an ID truly has two equal rows, erase it and add them together"
            )
        if count := np.count_nonzero(ledger.index.counts_under(digests)):
            notes.append(
                f"{count} rows have IDs that the model had; a correction erases the old row"
            )
    snapshot = ledger.snapshot.with_columns_of(schema)
    after = snapshot.preprocessor.including(raw)
    rows = raw._replace(weight=-raw.weight)
    if isinstance(after, MixedPreprocessor) and len(complete):
        widened = replace(ledger, snapshot=snapshot)
        rows, _, read = changed_groups(widened, rows, None, tolerance.source)
        after, notes = after.regrouped(rows), notes + read
    candidate = _updated(snapshot, after, rows, method)
    index = ledger.index.including(digests)
    done = escalate(replace(ledger, index=index), candidate.noting(*notes), method, tolerance)
    counts = {"n_added": len(complete), "n_skipped": len(table) - len(complete)}
    return done._replace(facts={**done.facts, **counts})


def _updated(snapshot: Snapshot, after: Preprocessor, rows: Rows, method: Method) -> Candidate:
    """The one update that every kind of model goes through."""
    if not len(rows.y):
        return Candidate(snapshot, Account("none"))
    accumulated, model = snapshot.state.accumulated, snapshot.preprocessor.model
    assert accumulated is not None
    if not accumulated.heading.any():  # before the first step after a fit
        started = replace(snapshot.state, accumulated=with_secret_heading(accumulated, Secret()))
        snapshot = replace(snapshot, state=started)
    state, request, unlearner, carry = snapshot.prepared(after, rows, method.unlearner)
    new, info = F.unlearn(model, state, request, unlearner=unlearner)
    if info.distribution is not None:
        raise InputError(
            "this method returns a distribution of its own, which a stored model cannot keep; "
            "use avu.functional.unlearn, whose info has it as `distribution`"
        )
    usable = info.status == Status.OK and math.isfinite(info.kl_estimate)
    result = carry(new) if usable else None
    return Candidate(result, unlearner.account(model, state, info), info.remainder)
