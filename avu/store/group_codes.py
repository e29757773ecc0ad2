"""Removes the traces of erased rows from a NumPyro model's group codes, sizes and names.

A user's function is not known to treat its groups alike. So each change here is only a proposal,
and is made if the function then gives the same densities. Otherwise only a refit can make it.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from avu.core.arrays import Positions
from avu.core.errors import InputError
from avu.core.rows import Rows
from avu.models.numpyro_binding import bind_again, in_code_order
from avu.models.numpyro_checks import described
from avu.models.numpyro_program import Program, nearby
from avu.models.numpyro_sizes import USUAL_FIRST, Range, gives_size, narrowed, with_range
from avu.models.numpyro_structure import prior_terms_at, read_by_level, whole_span
from avu.models.numpyro_survey import survey
from avu.models.numpyro_tracing import Argument, Layout
from avu.store.escalation import Candidate
from avu.store.fitting import Prepared
from avu.store.preprocessor import NAMELESS, Preprocessor
from avu.store.reindexing import reindexed
from avu.store.snapshot import Snapshot
from avu.store.sums import UNIT
from avu.tables.levels import levels_of
from avu.tables.table import Table

# The relative gap between two log densities that counts as none. Chosen by hand.
_ROUNDING = 1e-9


def with_compact_codes(candidate: Candidate, erased: Rows) -> Candidate:
    """Removes what a model's layout still shows of rows that have left it.

    The levels of a text column get the codes that a fresh fit would give them. Those that lost
    their rows come last, without names. A site whose size comes from a column's greatest code
    shrinks with it.

    Args:
        candidate: The result of the update.
        erased: The request's rows, as they were encoded before it.

    Returns:
        The candidate, with an objection if the request needs a refit, and with notes of what the
        file still shows of earlier rows.
    """
    assert candidate.snapshot is not None
    snapshot, schema = candidate.snapshot, candidate.snapshot.preprocessor.schema
    # Whether this request brought it about, for each column that cannot be closed up.
    stuck = dict[str, bool]()
    for name in filter(schema.features.get, schema.features):
        if closed := _empty_levels_last(snapshot, name, erased):
            snapshot = closed
        else:
            live = _live(snapshot.preprocessor, name)
            stuck[name] = not live[schema.codes_in(erased, name)].all()

    program = _program(snapshot.preprocessor)
    snapshot = _narrowed(snapshot, erased)
    coded = {schema.spans[name][0] for name in schema.coded}
    for own in _program(snapshot.preprocessor).layout.ranges or ():
        column, layout = own[0], _program(snapshot.preprocessor).layout
        if column in coded:
            continue
        at_an_end = bool(np.isin(erased.cells[:, column], own[1:3]).any())
        # An older file has no tallies, and so cannot tell which codes remain.
        if str(column) not in snapshot.preprocessor.tallies:
            stuck |= {layout.name_of(column): False} if at_an_end else {}
        elif closed := _shrunk(snapshot, own, erased):
            snapshot = closed
        else:
            stuck[layout.name_of(column)] = at_an_end and gives_size(program.code, layout, own)

    if classes := schema.classes:
        live = np.array(snapshot.preprocessor.class_counts) > 0
        # A row's hash holds the number of its class, so classes cannot be renumbered here.
        if live.sum() > 1 and not live[: live.sum()].all():
            stuck[schema.target] = not live[erased.y.astype(int)].all()
        named = replace(snapshot.preprocessor.schema, classes=_named(classes, live))
        snapshot = replace(snapshot, preprocessor=replace(snapshot.preprocessor, schema=named))

    cause = "a value of {!r} goes with its last row, and the function is another model without it"
    causes = (cause.format(name) for name, now in stuck.items() if now)
    notes = [f"the file may show which values {name!r} once had, until a refit" for name in stuck]
    compacted = candidate._replace(snapshot=_trimmed(snapshot), objection=next(causes, None))
    return compacted.noting(*notes)


def prepared_again(prep: Preprocessor, table: Table) -> tuple[Prepared, list[str]]:
    """Prepares a NumPyro model's refit, so that it keeps no level or code of an erased row.

    Args:
        prep: The model's preprocessor.
        table: The rows that stay.

    Returns:
        The prepared rows, and a note for each column whose levels have new codes.
    """
    old = prep.schema
    features = {
        name: levels and list(filter(set(levels_of(table, name)).__contains__, levels))
        for name, levels in old.features.items()
    }
    schema = replace(old, features=features)
    if old.classes:
        live = np.isin(old.classes, table.text(old.target))
        remaining = np.array(old.classes, object)[live].tolist()
        schema = replace(schema, classes=remaining if live.sum() > 1 else _named(old.classes, live))
    new = in_code_order(schema, table)
    moved = [name for name in new.coded if new.features[name] != schema.features[name]]
    moved += [new.target] * (new.classes != schema.classes)
    note = "the levels of {!r} have new codes, in the order of their values"
    notes = list(map(note.format, moved))
    program, raw = bind_again(_program(prep), old, new, table)
    return Prepared(Preprocessor.of(prep.settings, new, [raw], program), [table], [raw]), notes


def _empty_levels_last(snapshot: Snapshot, name: str, erased: Rows) -> Snapshot | None:
    """Moves a column's empty levels to the end, each with the parameters that only it uses.

    The result is None if that would change the model's density.
    """
    prep = snapshot.preprocessor
    model, live = _program(prep), _live(prep, name)
    count, order = int(live.sum()), np.argsort(~live, kind="stable")
    if live[:count].all():
        return snapshot
    schema, start = prep.schema, prep.schema.spans[name][0]
    part = Argument(name, "code" if name in schema.coded else "level", start, start + len(live))
    if model.layout.grouping[:1] == (start,):
        own = list(np.array(model.layout.own))
    else:
        reads = read_by_level(model, part)
        own = list(map(np.flatnonzero, reads & (reads.sum(0) == 1)))
    if [len(own[level]) for level in order] != list(map(len, own)):
        return None
    sources = np.arange(prep.n_parameters)
    sources[np.concatenate(own)] = np.concatenate([own[level] for level in order])
    before = _with_codes(erased, part, order[:count])
    after = _with_codes(erased, part, np.arange(count))
    if not _agree(model, before, model, after, sources):
        return None

    levels = _named(np.array(schema.features[name], object)[order].tolist(), live[order])
    schema = replace(schema, features=schema.features | {name: levels})
    sums, tallies = prep.sums, prep.tallies
    if part.kind == "level":
        columns = np.arange(schema.n_columns)
        columns[part.start : part.stop] = start + order
        sums = sums.select(columns.tolist())
    else:
        tally = tuple(tallies[str(start)][level] for level in order)
        first, second = list(sums.first), list(sums.second)
        first[start], second[start] = (
            sum(n * (code * UNIT) ** power for code, n in enumerate(tally)) for power in (1, 2)
        )
        sums = replace(sums, first=tuple(first), second=tuple(second))
        tallies = tallies | {str(start): tally}
    return reindexed(snapshot, replace(prep, schema=schema, sums=sums, tallies=tallies), sources)


def _narrowed(snapshot: Snapshot, erased: Rows) -> Snapshot:
    """Drops from an older file's layout the ranges of codes that its function does not need."""
    model = _program(snapshot.preprocessor)
    new = replace(model, layout=narrowed(model.code, model.layout))
    if not set(new.layout.ranges or ()) <= set(model.layout.ranges or ()):
        rows = erased.padded()
        if not _agree(model, rows, new, rows, np.arange(snapshot.preprocessor.n_parameters)):
            return snapshot
    return snapshot if new == model else _under(snapshot, _described(new))


def _shrunk(snapshot: Snapshot, own: Range, erased: Rows) -> Snapshot | None:
    """Shrinks a column's range to the codes that remain, or gives None if the model changes."""
    prep, (column, least, greatest, count) = snapshot.preprocessor, own
    model, codes = _program(prep), _codes(prep, column)
    part, top = Argument("", "whole", column, column + 1), int(codes[-1])
    rows = _with_codes(erased, part, codes)

    # The least code stays if the function has it written in, as `group - 5` does.
    for bottom in dict.fromkeys([least if least <= USUAL_FIRST else int(codes[0]), least]):
        if (bottom, top) == (least, greatest):
            return snapshot
        layout = with_range(model.layout, (column, bottom, top, min(count, top - bottom + 1)))
        try:
            layout = layout._replace(latents=survey(model.code, layout, 1).latents)
            sources = np.concatenate(list(_blocks(model.layout, layout, bottom - least)))
            layout = _described(replace(model, layout=_regrouped(layout, sources)))
        except (InputError, ValueError):  # the sites are not blocks of the old ones
            continue
        if _agree(model, rows, replace(model, layout=layout), rows, sources):
            return reindexed(snapshot, _retallied(prep, layout), sources)
    return None


def _trimmed(snapshot: Snapshot) -> Snapshot:
    """Drops empty groups from both ends, where the rows' own codes set the groups' span."""
    layout = _program(snapshot.preprocessor).layout
    if not layout.grouping or whole_span(layout) == (span := layout.spans[layout.grouping[0]]):
        return snapshot
    column = layout.grouping[0]
    codes = _codes(snapshot.preprocessor, column)
    by_text = any(part.kind == "code" and part.start == column for part in layout.arguments)
    own = layout.own[codes[0] - span[0] : codes[-1] - span[0] + 1]
    if by_text or own == layout.own:
        return snapshot
    return _under(snapshot, _with_groups(layout, int(codes[0]), own))


def _under(snapshot: Snapshot, layout: Layout) -> Snapshot:
    """Gives the model with the same parameters under another layout."""
    prep = snapshot.preprocessor
    if layout == _program(prep).layout:
        return snapshot
    return reindexed(snapshot, _retallied(prep, layout), np.arange(prep.n_parameters))


def _described(model: Program) -> Layout:
    """Describes a layout afresh, but adds no record of responses that the file lacks.

    Only a fit may record those, since the function at hand may not be the one that was fitted.
    """
    layout = described(model)[0]
    return layout if model.layout.responses else layout._replace(responses=())


def _blocks(old: Layout, new: Layout, skipped: int) -> Iterator[Positions]:
    """Yields each new site's positions among the old parameters.

    An axis that shrinks first loses `skipped` entries from its start.
    """
    start = 0
    for before, after in zip(old.latents, new.latents, strict=True):
        sizes = zip(before.free_shape, after.free_shape, strict=True)
        block = tuple(slice(None) if a == b else slice(skipped, skipped + b) for a, b in sizes)
        positions = start + np.arange(before.size).reshape(before.free_shape)[block]
        yield positions.reshape(after.size)
        start += before.size


def _regrouped(layout: Layout, sources: Positions) -> Layout:
    """Keeps the groups whose parameters are all among `sources`, at their new positions."""
    if not layout.grouping:
        return layout
    kept = np.flatnonzero(np.isin(layout.own, sources).all(1))
    own = sources.searchsorted(np.array(layout.own)[kept]).tolist()
    return _with_groups(layout, layout.grouping[1] + int(kept[:1].sum()), tuple(map(tuple, own)))


def _with_groups(layout: Layout, first: int, own: tuple[tuple[int, ...], ...]) -> Layout:
    if len(own) < 2:
        return layout._replace(grouping=(), own=())
    return layout._replace(grouping=(layout.grouping[0], first), own=own)


def _retallied(prep: Preprocessor, layout: Layout) -> Preprocessor:
    """Gives the preprocessor under this layout, with its counts of rows moved to match."""
    model, tallies = _program(prep), {}
    for column, (first, count) in layout.spans.items():
        if (tally := prep.tallies.get(str(column))) is not None:
            counts = dict(enumerate(tally, model.layout.spans[column][0]))
            tallies[str(column)] = tuple(counts.get(first + k, 0) for k in range(count))
    return replace(prep, own_model=replace(model, layout=layout), tallies=tallies)


def _agree(old: Program, before: Rows, new: Program, after: Rows, sources: Positions) -> bool:
    """Tests at one point that the losses match, and each new prior term is an old one."""
    centre = np.array(old.layout.centre)
    point = (centre + 20 * nearby(0 * centre, 7))[None]
    losses = old.row_slopes(before, point)[0], new.row_slopes(after, point[:, sources])[0]
    terms = np.sort(prior_terms_at(old.ungrouped, point)[0])
    wanted = np.asarray(prior_terms_at(new.ungrouped, point[:, sources]))[0]
    slack = _ROUNDING * (1 + np.abs(wanted))
    found = terms.searchsorted(wanted + slack) > terms.searchsorted(wanted - slack)
    return bool(found.all() and np.allclose(*losses, rtol=_ROUNDING))


def _with_codes(rows: Rows, part: Argument, codes: Positions) -> Rows:
    """Copies the rows, giving them these codes in turn and weights that tell them apart."""
    rows = rows.take(np.arange(len(codes)) % len(rows.y))
    cells = rows.cells
    if part.kind == "level":
        cells[:, part.start : part.stop] = np.eye(part.size)[codes]
    else:
        cells[:, part.start] = codes
    weight = np.random.default_rng(0).uniform(0.5, 1.5, len(codes))
    return rows._replace(x=cells[:, :-1], y=cells[:, -1], weight=weight).padded()


def _codes(prep: Preprocessor, column: int) -> Positions:
    """Gives the codes that some row has in this column."""
    return _program(prep).layout.spans[column][0] + np.flatnonzero(prep.tallies[str(column)])


def _live(prep: Preprocessor, name: str) -> np.ndarray:
    return np.array([not level.startswith(NAMELESS) for level in prep.schema.features[name] or []])


def _named(levels: list[str], live: np.ndarray) -> list[str]:
    return [level if live[i] else f"{NAMELESS}{i}" for i, level in enumerate(levels)]


def _program(prep: Preprocessor) -> Program:
    assert prep.program
    return prep.program
