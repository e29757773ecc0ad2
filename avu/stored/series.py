"""Erasing from a time series, where a row is also a lag of the rows after it."""

import functools

from avu.errors import InputError
from avu.models.autoregressive import Autoregressive
from avu.stored.ledger import Ledger
from avu.stored.row_index import id_digest
from avu.values.rows import Rows


def changed_terms(ledger: Ledger, erased: Rows, neighbours: Rows | None) -> tuple[Rows, str]:
    """Weighted terms whose loss sums to -log p(D_e | W, D_r), and a note of the rows read."""
    frame = ledger.state.frame
    model = frame.model
    assert isinstance(model, Autoregressive)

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
