"""A change to a stored model that has been worked out, and is not yet made."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from avu.core.errors import warn
from avu.store.ledger import Ledger, Receipt
from avu.store.recognition import Recognised
from avu.store.references import reference_text
from avu.store.row_index import checksum


class Transaction(NamedTuple):
    """The next ledger, and the fields of its receipt. Its index still holds the rows `leaving`."""

    ledger: Ledger
    method: str
    notes: Sequence[str] = ()
    facts: Mapping[str, Any] = {}
    leaving: Recognised | None = None

    def committed(self, reference: object, dry_run: bool) -> tuple[Ledger, Receipt]:
        """Writes the receipt and warns of its notes. Unless `dry_run`, the rows leave the index."""
        ledger, method, notes, facts, leaving = self
        rows = ledger.index.checksum - (checksum(leaving.digests) if leaving else 0)
        ledger, receipt = ledger.recorded(
            rows, method, notes, reference=reference_text(reference), **facts
        )
        for note in notes:  # first, since a warning can be made to raise
            warn(note)
        if leaving and not dry_run:
            ledger.index.remove(leaving.positions)
        return ledger, receipt
