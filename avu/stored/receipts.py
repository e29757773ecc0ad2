"""A hash-chained log of what was done to a model. It holds no IDs and no row values."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

from avu.errors import VerificationError
from avu.version import __version__


@dataclass(frozen=True)
class Receipt:
    """One entry of the log. The first is the fit itself, with the method "fit".

    `kl_estimate` is an upper estimate, not a bound, of the KL to retraining that has built up
    since the last full fit. `notes` say what to know or do next. `hash` covers every
    logged field, and through `previous` every earlier entry.
    """

    sequence: int
    time: str
    method: str
    n_erased: int
    n_rows: int
    kl_estimate: float
    notes: tuple[str, ...]
    version: str
    model_before: str
    model_after: str
    previous: str
    hash: str
    # They could confirm a guess at the erased rows, so the log does not keep them.
    diagnostics: Mapping[str, float] = field(default_factory=dict, compare=False)


def logged(receipt: Receipt) -> dict[str, Any]:
    return {name: value for name, value in vars(receipt).items() if name != "diagnostics"}


def next_receipt(
    log: Sequence[Receipt],
    method: str,
    n_erased: int,
    n_rows: int,
    kl_estimate: float,
    notes: Sequence[str],
    model_hash: str,
) -> Receipt:
    receipt = Receipt(
        sequence=len(log),
        time=datetime.now(UTC).isoformat(timespec="seconds"),
        method=method,
        n_erased=n_erased,
        n_rows=n_rows,
        kl_estimate=float(kl_estimate),
        notes=tuple(notes),
        version=__version__,
        model_before=log[-1].model_after if log else "",
        model_after=model_hash,
        previous=log[-1].hash if log else "",
        hash="",
    )
    return replace(receipt, hash=_entry_hash(receipt))


def verify_log(log: Sequence[Receipt], model_hash: str, head: str | None) -> None:
    """Whoever can write the file can rebuild the whole chain. Only `head` rules that out."""
    previous = ("", "")
    for position, receipt in enumerate(log):
        if receipt.hash != _entry_hash(receipt):
            raise VerificationError(f"entry {position} of the log has been edited")
        if (receipt.sequence, receipt.previous, receipt.model_before) != (position, *previous):
            raise VerificationError(
                f"the log breaks at entry {position}: an entry was dropped, added or moved"
            )
        previous = (receipt.hash, receipt.model_after)
    if previous[1] != model_hash:
        raise VerificationError(
            "the model is not the one in the last receipt: it was edited, or entries were dropped"
        )
    if head is not None and head.strip().lower() != previous[0]:
        earlier = [receipt.sequence for receipt in log if receipt.hash == head]
        cause = (
            f"it is that of entry {earlier[0]} of {len(log) - 1}"
            if earlier
            else "the log was rewritten or rolled back"
        )
        raise VerificationError(f"the given hash is not the log's latest: {cause}")


def _entry_hash(receipt: Receipt) -> str:
    return hashlib.sha256(
        json.dumps({**logged(receipt), "hash": ""}, sort_keys=True).encode()
    ).hexdigest()
