"""Turns a request to a mixed model into the whole groups that it takes out and puts in."""

from typing import Any

import jax
import numpy as np

from avu.core.arrays import PerRow
from avu.core.errors import InputError
from avu.core.rows import Rows
from avu.store.group_sizes import GroupSizes, are_nested
from avu.store.grouping import MixedPreprocessor
from avu.store.ledger import Ledger
from avu.store.recognition import Recognised, located_among
from avu.store.row_index import Digests
from avu.tables.reading import read_parts
from avu.tables.table import Table


def changed_groups(
    ledger: Ledger, rows: Rows, erased: Recognised | None, source: Any
) -> tuple[Rows, int, list[str]]:
    """Finds the terms of the likelihood that change when some rows leave or join.

    A group is one term. So one that keeps other rows leaves as it was, and joins as it will be.

    Args:
        ledger: The model before the request.
        rows: The raw rows. Those that join have a negative weight.
        erased: Where they are in the model, if they leave.
        source: A table, or None. It is read only if a group keeps other rows.

    Returns:
        The raw rows of those terms, the number of groups, and notes for the receipt.

    Raises:
        InputError: If a group keeps rows that `source` lacks.
    """
    prep = ledger.preprocessor
    assert isinstance(prep, MixedPreprocessor)
    touched = GroupSizes.of(prep.codes(rows)[:, prep.outermost])
    others = prep.groups[prep.outermost].sizes_of(touched.codes) - touched.sizes * bool(erased)
    if not (count := int(others.sum())):
        _require_nested(prep, rows, rows.take(slice(0)))
        return rows, len(touched.codes), []
    shared, label = touched.codes[others > 0], prep.model.factors[prep.outermost].label
    leaving = erased.digests if erased else None
    found = None if source is None else rows_of_groups(ledger, source, shared, leaving)
    if found is None or len(found.y) != count:
        lack = "Give a table that holds them with --source"
        if found is not None:
            lack = f"The source has only {len(found.y)} of them as they were learnt"
        raise InputError(
            f"the request changes {len(shared)} groups of {label!r} that have {count} other rows "
            f"in the model, and a group is updated from all its rows; nothing was changed. {lack}"
        )
    _require_nested(prep, rows, found)
    note = f"read other rows of the groups of {label!r} that the request changed"
    return joined(rows, found, found._replace(weight=-found.weight)), len(touched.codes), [note]


def _require_nested(prep: MixedPreprocessor, rows: Rows, others: Rows) -> None:
    """Refuses rows that would put an inner group into a second outer one."""
    joining, old = prep.codes(rows)[rows.weight < 0], prep.codes(others)
    together = all(
        (GroupSizes.of(old[:, i]).sizes_of(own) == prep.groups[i].sizes_of(own)).all()
        for i, own in enumerate(joining.T)
        if i in prep.integrated
    )
    if not (together and are_nested(np.vstack([joining, old]), prep.integrated)):
        raise InputError(
            "the model's factors are nested, and these rows would make them crossed; refit on the "
            "whole table with --allow-changes"
        )


def rows_of_groups(
    ledger: Ledger, source: Any, codes: PerRow, leaving: Digests | None = None
) -> Rows:
    """Picks out of a table the model's own rows of some outermost groups.

    Args:
        ledger: The model.
        source: The table. It may hold any other rows, and copies of these.
        codes: The groups.
        leaving: The hashes of rows that do not count.

    Returns:
        The raw rows, each as often as both the model and the table hold it.
    """
    prep, parts, digests = ledger.preprocessor, [], []
    assert isinstance(prep, MixedPreprocessor)
    name = list(prep.terms)[prep.outermost]
    for table in read_parts(source):
        wanted = np.isin(prep.schema.computed_column(table, name), codes)
        found = located_among(ledger, table.take(np.flatnonzero(wanted)))[0]
        parts.append(found.rows)
        digests.append(found.digests)
    # The rows that leave take their places in the index first, whether or not the table has them.
    first = digests[0][:0] if leaving is None else leaving
    positions = ledger.index.locate(np.concatenate([first, *digests]))[len(first) :]
    return joined(*parts).take(positions >= 0)


def own_rows(ledger: Ledger, table: Table) -> Rows | None:
    """Gives those raw rows of a table that are the model's own, or None if it has no targets."""
    try:
        return located_among(ledger, table)[0].rows
    except InputError:
        return None


def joined(*parts: Rows) -> Rows:
    return jax.tree.map(lambda *pieces: np.concatenate(pieces), *parts)
