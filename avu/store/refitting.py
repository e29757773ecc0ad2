"""Fitting a stored model again, which resets its estimate and keeps its log."""

from collections.abc import Sequence
from dataclasses import replace

from avu.store.draws import Sampling, draws_per_chain
from avu.store.fitting import Prepared, indexed_as_before, prepare_again, prepare_retained
from avu.store.ledger import Ledger
from avu.store.recognition import Recognised, require_retained
from avu.store.transaction import Transaction
from avu.tables.table import TableParts, whole


def refit(
    ledger: Ledger,
    retained: TableParts,
    erased: Recognised | None = None,
    notes: Sequence[str] = (),
) -> Transaction:
    """Fits the rows that stay from scratch, which renews the statistic and resets the estimate.

    Args:
        ledger: The model.
        retained: Exactly the rows that stay, in parts.
        erased: The rows that leave, if the refit serves a request.
        notes: What the receipt should say.

    Returns:
        The change to make.

    Raises:
        InputError: If `retained` is not exactly the rows that stay.
        ConvergenceError: If the fit fails.
    """
    prep = ledger.preprocessor
    retained = [whole(retained)] if prep.program or prep.series else retained
    parts = require_retained(ledger, retained, erased)[0]
    if prep.program:
        from avu.store.group_codes import prepared_again  # NumPyro is slow to import

        prepared, renumbered = prepared_again(prep, whole(parts))
    else:
        prepared, renumbered = prepare_retained(prep, parts), []
    return Transaction(_refitted(ledger, prepared), "retrain", [*notes, *renumbered])


def refit_as_it_stands(ledger: Ledger, parts: TableParts) -> Transaction:
    """Refits on any table with the model's columns, counting rows added, changed and gone."""
    prepared = prepare_again(ledger.preprocessor, parts)
    new = _refitted(ledger, prepared)
    index = indexed_as_before(ledger.preprocessor, prepared, ledger.key) or new.index
    added, changed, gone = ledger.index.changes_to(index, bool(new.schema.id))
    notes = [f"accepted the table as it stands: {added} rows added, {changed} changed, {gone} gone"]
    if added and any(receipt.n_erased for receipt in ledger.log):
        notes.append("a model cannot know its erased rows again, so check that none was added")
    facts = {"n_added": added, "n_changed": changed, "n_erased": gone}
    return Transaction(new, "retrain", notes, facts)


def _refitted(ledger: Ledger, prepared: Prepared) -> Ledger:
    per_chain = draws_per_chain(ledger.snapshot.state)
    snapshot, index = prepared.fitted_and_indexed(Sampling.secret(per_chain), ledger.key)
    return replace(ledger, snapshot=snapshot, index=index)
