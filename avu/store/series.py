"""Erasing rows of an autoregression, which changes the terms of the rows around them."""

import functools

from avu.core.errors import InputError
from avu.core.rows import Rows
from avu.store.ledger import Ledger
from avu.store.recognition import holds, recognise
from avu.tables.table import TableParts, whole


def changed_terms(ledger: Ledger, erased: Rows, near: TableParts | None) -> tuple[Rows, str]:
    """Finds the terms of an autoregression whose weighted loss is -log p(D_e | W, D_r).

    They are the terms of the erased rows and of the later rows that are conditioned on them, with
    weight 1, and the terms that those later rows have afterwards, with weight -1.

    Args:
        ledger: The model.
        erased: The encoded rows that leave.
        near: Rows of the model that include the erased rows' neighbours.

    Returns:
        The terms, in the fit's coordinates, and a note of how many other rows were read.

    Raises:
        InputError: If a neighbour that is needed was not given. The message lists them.
    """
    prep = ledger.preprocessor
    model, offered = prep.series, {}
    assert model is not None
    if near is not None:
        (table,) = prep.schema.complete_parts([whole(near)])
        neighbours = recognise(ledger, table, remedy="").rows
        offered = model.series(prep.scaling.apply(neighbours), neighbours)

    @functools.cache
    def present(time: int) -> bool:
        return holds(ledger, str(time))

    leaving = model.series(prep.scaling.apply(erased), erased)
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
            f"{prep.schema.id} {listed}; give them with --neighbours. Nothing was changed"
        )
    after = {time: offered[time] for time in needed}
    before = after | leaving
    removed = [(time, before) for time in (*leaving, *affected)]
    terms = model.terms(removed + [(time, after) for time in affected])
    terms.weight[len(removed) :] = -1.0
    return terms, f"read {len(needed)} neighbouring rows, which stay in the model"
