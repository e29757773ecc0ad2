"""A change to a stored model that has been worked out, and is not yet made."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from avu.core.errors import warn
from avu.store.ledger import Ledger, Receipt
from avu.store.recognition import Recognised
from avu.store.references import reference_text
from avu.store.row_index import checksum


class Transaction(NamedTuple):
    """A change to a stored model, with the fields of its receipt.

    Attributes:
        ledger: The model after the change, but without the new receipt.
        method, notes: As in `Receipt`.
        facts: Further fields of the receipt, by name.
        leaving: The erased rows, if the ledger's index still holds them.
    """

    ledger: Ledger
    method: str
    notes: Sequence[str] = ()
    facts: Mapping[str, Any] = {}
    leaving: Recognised | None = None

    def committed(self, reference: object, dry_run: bool) -> tuple[Ledger, Receipt]:
        """Adds the receipt to the log, and issues each of its notes as a warning.

        Args:
            reference: The caller's own text for the receipt, or None.
            dry_run: Whether to leave the index alone. Otherwise the erased rows are removed from it
                in place, and the ledger from before the change shares that index.

        Returns:
            The new ledger, and the receipt in full.
        """
        ledger, method, notes, facts, leaving = self
        rows = ledger.index.checksum - (checksum(leaving.digests) if leaving else 0)
        text = reference_text(reference)
        ledger, receipt = ledger.recorded(rows, method, notes, reference=text, **facts)
        for note in notes:  # first, since a warning can be made to raise
            warn(note)
        if leaving and not dry_run:
            ledger.index.remove(leaving.positions)
        return ledger, receipt
