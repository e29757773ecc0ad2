"""Serving a request: one signed update for rows that leave or join, or a refit."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from avu.core.arrays import Status
from avu.core.errors import InputError, ToleranceError
from avu.core.noise import Secret
from avu.core.rows import Rows, request_size
from avu.learners.variational import FIT_ERROR
from avu.store import exact
from avu.store.at_mode import AtMode, Choice, with_columns_of
from avu.store.coordinates import Change, parameters_of, without_empty_levels
from avu.store.fitting import (
    Prepared,
    Sampling,
    admitted,
    indexed_as_before,
    prepare_again,
    prepare_retained,
)
from avu.store.ledger import Ledger
from avu.store.moving import Deletion
from avu.store.preprocessor import Preprocessor, Snapshot
from avu.store.recognition import Recognised, recognise, require_retained
from avu.store.row_index import RowIndex, id_digests, row_digests
from avu.store.tolerance import Tolerance
from avu.tables.expressions import without_reference
from avu.tables.table import Table, each_part, whole
from avu.unlearners import residue
from avu.unlearners.expansion import Request
from avu.unlearners.masking import with_secret_heading
from avu.unlearners.policy import Policy, advice
from avu.unlearners.remainder import Remainder
from avu.unlearners.unlearner import Unchanged

_PARTLY_MASKED = (
    "the model cannot bear enough noise to hide these rows from someone who has its file and the "
    "remaining rows; a refit removes every trace"
)


class Served(NamedTuple):
    """The next ledger, and fields for its receipt. Its index still holds the rows `leaving`."""

    ledger: Ledger
    method: str
    notes: Sequence[str] = ()
    facts: Mapping[str, Any] = {}
    leaving: Recognised | None = None


class Downdate(NamedTuple):
    """`state` is None if the method failed. An exact one has no `remainder`, and needs no mask."""

    state: Snapshot | AtMode | None
    method: str
    notes: Sequence[str] = ()
    diagnostics: Mapping[str, float] = {}
    remainder: Remainder | None = None


def erase(
    ledger: Ledger,
    erased: Recognised,
    policy: Policy | Choice,
    tolerance: Tolerance,
    neighbours: Table | None = None,
) -> Served:
    """What the ledger would be without these rows. It changes nothing."""
    preprocessor, notes = ledger.state.preprocessor, []
    if preprocessor.schema.id and (others := ledger.index.others_with_same_id(erased.positions)):
        notes.append(f"{others} other rows with the same IDs are still in the model")

    remaining = preprocessor.without(erased.rows)
    lost = dict[str, tuple[str, ...]]()
    for name, level in remaining.empty_levels:
        name = without_reference(name)  # the log would keep the name of that level
        lost[name] = (*lost.get(name, ()), str(level))
    notes += [f"a category of column {name!r} went with its last row" for name in lost]
    served = _without(_with_heading(ledger), erased, remaining, policy, tolerance, neighbours)
    facts = {"n_erased": len(erased.positions), "n_skipped": len(erased.skipped)}
    unlogged = {"skipped": tuple(erased.skipped), "lost_levels": lost}
    return served._replace(
        notes=[*notes, *served.notes], facts={**served.facts, **facts, **unlogged}
    )


def _without(
    ledger: Ledger,
    erased: Recognised,
    remaining: Preprocessor,
    policy: Policy | Choice,
    tolerance: Tolerance,
    neighbours: Table | None,
) -> Served:
    preprocessor, counts, notes = ledger.state.preprocessor, remaining.class_counts, []
    loses_class = 0 in counts and np.count_nonzero(counts) > 1 and not remaining.program
    if (policy.refits or loses_class) and (rest := tolerance.remaining(ledger, erased)):
        return refit(ledger, rest, erased)
    remedy = "give the retained rows to refit without it" if loses_class else "a fit needs two"
    remaining.require_fittable("the request would leave", remedy)

    if isinstance(policy, Choice):
        return _without_at_mode(ledger, erased, remaining, policy, tolerance)
    assert isinstance(ledger.state, Snapshot)
    regression = ledger.state.draws is None and not (preprocessor.program or preprocessor.series)
    change = Change(preprocessor, remaining, ledger.state.statistic if regression else None)
    if not (len(erased.positions) or policy.refits):
        result = Downdate(ledger.state, Unchanged.name)
    elif preprocessor.series:
        offered = _offered(ledger, tolerance.retained if neighbours is None else [neighbours])
        terms, note = changed_terms(ledger, erased.rows, offered)
        notes.append(note)
        result = downdate(ledger.state, change, terms, policy)
    elif _can_be_exact(ledger.state, policy):
        result = _exactly(ledger.state, remaining)
    else:
        result = downdate(ledger.state, change, change.terms(erased.rows), policy)

    cause = _shortfall(result, tolerance)
    if (
        preprocessor.program
        and isinstance(result.state, Snapshot)
        and len(erased.positions)
        and not cause
    ):
        from avu.store.group_codes import closed_up  # NumPyro is slow to import

        state, cause, kept = closed_up(result.state, erased.rows)
        result = result._replace(state=state, notes=[*result.notes, *kept])
    result = _masked(result, len(erased.positions))
    exposed = _PARTLY_MASKED in result.notes and tolerance.by_default
    if exposed and (rest := tolerance.remaining(ledger, erased)):
        because = "refitted, because noise could not hide the rows"
        return refit(ledger, rest, erased, [*notes, because])
    if cause := cause or _shortfall(result, tolerance):
        rest = tolerance.require_remaining(ledger, erased, cause, "refit")
        return refit(ledger, rest, erased, [*notes, f"refitted, because {cause}"])
    return _served(ledger, result, notes, erased)


def _without_at_mode(
    ledger: Ledger,
    erased: Recognised,
    remaining: Preprocessor,
    choice: Choice,
    tolerance: Tolerance,
) -> Served:
    """Where a Gaussian is refitted, a mode is polished."""
    notes, retained = [], tolerance.retained
    assert isinstance(ledger.state, AtMode)
    if choice.reads_retained and (retained := tolerance.remaining(ledger, erased)) is None:
        raise InputError(
            f"the method {choice.name!r} needs the retained rows; give them with --retained"
        )
    if len(erased.rows.y):
        result = _at_mode(ledger.state, remaining, erased.rows, choice)
        if choice.name != "certified_removal":  # its own step comes later
            result = _masked(result, len(erased.positions))
    else:
        result = Downdate(ledger.state, Unchanged.name)
    if cause := _shortfall(result, tolerance):
        retained = retained or tolerance.require_remaining(ledger, erased, cause, "polish")
    if not isinstance(state := result.state, AtMode):
        assert retained is not None
        return refit(ledger, retained, erased, ["refitted, because the update failed"])
    if retained is not None and (cause or state.unproved or choice.reads_retained):
        raw = require_retained(ledger, retained, erased)[1]
        if remaining.empty_levels:
            columns = remaining.columns_for(state.preprocessor.schema)
            raw = each_part(lambda rows: rows._replace(x=rows.x[:, columns]), raw)
            erased = erased._replace(rows=erased.rows._replace(x=erased.rows.x[:, columns]))
        if choice.name == "certified_removal":
            state, figures = state.removed(erased.rows, raw)
            notes.append("certified_removal read the retained rows")
            # Its Hessian is taken afresh, so only its point has a residue.
            left = Remainder(expected=(state.kl_estimate - FIT_ERROR) ** 0.5)
            state = _masked(
                Downdate(state, choice.name, remainder=left), len(erased.positions)
            ).state
            assert isinstance(state, AtMode)
            cause = tolerance.breach(state.kl_estimate)
            result = Downdate(state, choice.name, (), figures)
        if cause or choice.name != "certified_removal":
            state, figures = state.polished(raw, tolerance.asked)
            notes += [f"polished, because {cause}"] * bool(cause and not choice.reads_retained)
            result = Downdate(state, "polish", (), figures)
    return _served(ledger, result, notes, erased)


def _at_mode(state: AtMode, preprocessor: Preprocessor, rows: Rows, choice: Choice) -> Downdate:
    new, remainder = state.without(preprocessor, rows, choice) or (None, None)
    return Downdate(new, choice.step(state.statistic), remainder=remainder)


def _masked(result: Downdate, n_erased: int) -> Downdate:
    """With the noise that hides what the request left of its rows."""
    if result.state is None or result.remainder is None or not n_erased:
        return result
    state: Snapshot | AtMode
    if isinstance(result.state, AtMode):
        state, partial = result.state.masked(result.remainder, n_erased)
    else:
        preprocessor = result.state.preprocessor
        groups = preprocessor.program.sparse if preprocessor.program else None
        unread = None if preprocessor.program else parameters_of(preprocessor, preprocessor.unread)
        if groups:
            unread = np.isin(
                np.arange(preprocessor.n_parameters), groups.own[preprocessor.empty_groups]
            )
        statistic, partial = residue.masked(
            result.state.statistic, result.remainder, n_erased, Secret(), groups, unread
        )
        state = replace(result.state, statistic=statistic)
    return result._replace(state=state, notes=[*result.notes, *[_PARTLY_MASKED] * partial])


def _with_heading(ledger: Ledger) -> Ledger:
    """Before the first step after a fit, the estimate's heading gets its secret start."""
    statistic: Any = ledger.state.statistic
    if statistic.accumulated.heading.any():
        return ledger
    statistic = replace(statistic, accumulated=with_secret_heading(statistic.accumulated, Secret()))
    return replace(ledger, state=replace(ledger.state, statistic=statistic))


def _can_be_exact(state: Snapshot, policy: Policy) -> bool:
    """A method or a network that was asked for is the one that runs."""
    by_default = policy.name == "avu" and policy.weights is None
    return by_default and state.draws is None and state.preprocessor.cross_products is not None


def _exactly(state: Snapshot, preprocessor: Preprocessor) -> Downdate:
    return Downdate(
        exact.refitted(without_empty_levels(preprocessor), state.statistic.rung), exact.NAME
    )


def add(ledger: Ledger, table: Table, policy: Policy | Choice, tolerance: Tolerance) -> Served:
    """What the ledger would be with the rows of `table`. It changes nothing."""
    anew = "refit on the whole table with --allow-changes"
    if ledger.state.preprocessor.series:
        raise InputError(f"the rows of a series depend on one another; to add some, {anew}")
    if policy.refits or isinstance(policy, Choice) and policy.reads_retained:
        raise InputError(f"the method {policy.name!r} needs all the rows, so {anew}")
    schema, complete, raw = admitted(ledger.state, table)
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
    state = with_columns_of(schema, _with_heading(ledger).state)
    change = Change(state.preprocessor, state.preprocessor.including(raw))
    if not len(complete):
        result = Downdate(state, Unchanged.name)
    elif isinstance(policy, Choice):
        assert isinstance(state, AtMode)
        result = _at_mode(state, change.new, _negated(raw), policy)
    elif isinstance(state, Snapshot) and _can_be_exact(state, policy):
        result = _exactly(state, change.new)
    else:
        assert isinstance(state, Snapshot)
        terms = change.terms(raw)
        if state.draws is None and not state.preprocessor.program:
            state = replace(state, statistic=change.warm_start(state.statistic, terms))
        result = downdate(state, change, _negated(terms), policy)
    if cause := _shortfall(result, tolerance):
        raise ToleranceError(f"{cause}; nothing was changed. Instead, {anew}")
    index = RowIndex(np.concatenate([ledger.index.digests, digests]))
    served = _served(replace(ledger, index=index), result, notes)
    counts = {"n_added": len(complete), "n_skipped": len(table) - len(complete)}
    return served._replace(facts={**served.facts, **counts})


def _negated(rows: Rows) -> Rows:
    return rows._replace(weight=-rows.weight)


def _served(
    ledger: Ledger, result: Downdate, notes: list[str], leaving: Recognised | None = None
) -> Served:
    state, diagnostics = result.state, dict(result.diagnostics)
    assert state is not None
    advised = advice(state.kl_estimate)
    if isinstance(state, AtMode):
        advised, diagnostics = state.advice(bool(advised)), diagnostics | state.diagnostics
    notes, facts = [*result.notes, *notes, *advised], {"diagnostics": diagnostics}
    return Served(replace(ledger, state=state), result.method, notes, facts, leaving)


def downdate(state: Snapshot, change: Change, terms: Rows, policy: Policy) -> Downdate:
    """Update the Gaussian, take any draws along, and change to the new coordinates.

    The loss of `terms`, which are in the fit's coordinates, is -log p(D_e | W, D_r).
    """
    preprocessor, model, before = state.preprocessor, state.preprocessor.model, state.statistic
    remaining = change.new
    request = Request(terms.padded(request_size(len(terms.y))), change.refit_prior)
    # Where draws are reweighted, another policy serves the Gaussian that is kept beside them.
    beside = None if state.draws is None else policy.reweighting()
    after, info, name, notes = (beside or policy).served(
        model, before, request, remaining.empty_groups
    )
    usable = info.status == Status.OK and math.isfinite(info.kl_estimate)
    if state.draws is None:
        return Downdate(
            change.carry(Snapshot(preprocessor, after)) if usable else None,
            name,
            notes,
            {},
            info.remainder,
        )

    deletion = Deletion(state, request, remaining.empty_groups & ~preprocessor.empty_groups)
    remainder = info.remainder if usable else None
    if beside:
        name, notes = policy.name, []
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
    return Downdate(new, outcome.method or name, notes, outcome.diagnostics, remainder)


def _shortfall(result: Downdate, tolerance: Tolerance) -> str | None:
    if result.state is not None:
        return tolerance.breach(result.state.kl_estimate)
    figures = " (Pareto k {pareto_k:.2f}, {effective_draws:.0f} effective draws)"
    details = figures.format_map(result.diagnostics) if result.diagnostics else ""
    return f"{result.method} gave no valid posterior{details}"


def refit(
    ledger: Ledger,
    retained: Iterable[Table],
    erased: Recognised | None = None,
    notes: Sequence[str] = (),
) -> Served:
    """A full fit to the rows that stay. It renews the statistic and resets the estimate."""
    preprocessor = ledger.state.preprocessor
    retained = [whole(retained)] if preprocessor.program or preprocessor.series else retained
    parts = require_retained(ledger, retained, erased)[0]
    if preprocessor.program:
        from avu.store.group_codes import prepared_again  # NumPyro is slow to import

        prepared, renumbered = prepared_again(preprocessor, whole(parts))
        return Served(_refitted(ledger, prepared), "retrain", [*notes, *renumbered])
    return Served(_refitted(ledger, prepare_retained(preprocessor, parts)), "retrain", notes)


def refit_as_it_stands(ledger: Ledger, parts: Iterable[Table]) -> Served:
    """A full fit to any table with the model's columns."""
    new = _refitted(ledger, prepared := prepare_again(ledger.state.preprocessor, parts))
    index = indexed_as_before(ledger.state.preprocessor, prepared, ledger.key) or new.index
    added, changed, gone = ledger.index.changes_to(index, bool(new.state.preprocessor.schema.id))
    notes = [f"accepted the table as it stands: {added} rows added, {changed} changed, {gone} gone"]
    if added and any(receipt.n_erased for receipt in ledger.log):
        notes.append("a model cannot know its erased rows again, so check that none was added")
    return Served(new, "retrain", notes, {"n_added": added, "n_changed": changed, "n_erased": gone})


def _refitted(ledger: Ledger, prepared: Prepared) -> Ledger:
    per_chain = 0 if isinstance(ledger.state, AtMode) else ledger.state.draws_per_chain
    state, index = prepared.fitted_and_indexed(Sampling.secret(per_chain), ledger.key)
    return replace(ledger, state=state, index=index)


def _offered(ledger: Ledger, neighbours: Iterable[Table] | None) -> Rows | None:
    if neighbours is None:
        return None
    (table,) = ledger.state.preprocessor.schema.complete_parts([whole(neighbours)])
    return recognise(ledger, table, remedy="").rows


def changed_terms(ledger: Ledger, erased: Rows, neighbours: Rows | None) -> tuple[Rows, str]:
    """A series' terms, whose weighted loss is -log p(D_e | W, D_r), and a note of the rows read."""
    preprocessor = ledger.state.preprocessor
    model = preprocessor.series
    assert model is not None

    @functools.cache
    def present(time: int) -> bool:
        return bool(ledger.index.counts_under(id_digests(ledger.key, [str(time)])))

    leaving = model.series(preprocessor.scaling.apply(erased), erased)
    offered = model.series(preprocessor.scaling.apply(neighbours), neighbours) if neighbours else {}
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
            f"{preprocessor.schema.id} {listed}; give them with --neighbours. Nothing was changed"
        )
    after = {time: offered[time] for time in needed}
    before = after | leaving
    removed = [(time, before) for time in (*leaving, *affected)]
    terms = model.terms(removed + [(time, after) for time in affected])
    terms.weight[len(removed) :] = -1.0
    return terms, f"read {len(needed)} neighbouring rows, which stay in the model"
