"""The whole content of a model file, and the hash-chained log of what was done to it."""

import hashlib
import json
import math
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np

from avu.core.digits import rounded_up
from avu.core.errors import VerificationError, warn
from avu.migrations.model_file import needs_upgrade
from avu.statistics.proof import gaussian_epsilon
from avu.store.layout import frozen, parts_of, read, snapshot_of, stored
from avu.store.row_index import Checksum, RowIndex
from avu.store.snapshot import Parts, Snapshot
from avu.unlearners.amortized import Weights
from avu.version import __version__

# What the log keeps of a receipt. The second keys are stored only where they say something.
_RECEIPT = (
    *("sequence", "time", "method", "n_erased", "n_rows", "kl_estimate", "notes", "version"),
    *("model_before", "model_after", "previous", "hash"),
)
_OPTIONAL = ("kl_bound", "reference", "n_skipped", "n_added", "n_changed", "certified_kl")
_WEIGHTS = "weights/"
# The significant digits that the log keeps. In full, these figures would confirm a guess at a row.
_COARSE = {"kl_estimate": 1, "kl_bound": 1, "certified_kl": 2}
# The method of a receipt that records only an upgrade of the file.
UPGRADE = "upgrade"


@dataclass(frozen=True)
class Receipt:
    """One entry of the log. The first is the fit itself, with the method "fit".

    `kl_estimate` is an upper estimate, not a bound, of the KL to retraining that has built up
    since the last full fit. `kl_bound` is a proved bound on the KL between one `release` and that
    of a retrain, for all requests so far, and is infinite where there is none. `notes` say what to
    know or do next. `hash` covers every logged field, and through `previous` every earlier entry.

    `reference` is the caller's own. `n_skipped` counts what was asked for but left out. A refit
    that allows changes counts rows that are gone as erased. `certified_kl` is what `certify` found.

    Only the receipt that a request returns is complete. Some of it could confirm a guess at the
    erased rows, so the log rounds its KLs up to one or two digits. It does not keep `diagnostics`,
    the IDs in `skipped`, or `lost_levels`, the categories that went with their last rows.
    """

    sequence: int
    time: str
    method: str
    n_erased: int
    n_rows: int
    kl_estimate: float = field(compare=False)
    notes: tuple[str, ...]
    version: str
    model_before: str
    model_after: str
    previous: str
    hash: str
    diagnostics: Mapping[str, float] = field(default_factory=dict, compare=False)
    kl_bound: float = field(default=math.inf, compare=False)
    reference: str | None = None
    n_skipped: int = 0
    n_added: int = 0
    n_changed: int = 0
    certified_kl: float | None = field(default=None, compare=False)
    skipped: tuple[str, ...] = field(default=(), compare=False)
    lost_levels: Mapping[str, tuple[str, ...]] = field(default_factory=dict, compare=False)

    def epsilon(self, delta: float = 1e-4) -> float:
        """By `kl_bound`, one release and a retrain's are (epsilon, delta)-indistinguishable."""
        return gaussian_epsilon(self.kl_bound, delta)


class Opened(NamedTuple):
    """The format of an older file, and the hash of the model as that file stored it."""

    version: int
    model_hash: str


@dataclass(frozen=True)
class Ledger:
    """`key` keys the row hashes. `salt` goes into the model's hash and is replaced by every
    update, so that an old hash in the log cannot confirm a guess at an erased row. `opened` is set
    while the model has been upgraded from an older format, and the log does not yet say so.
    """

    snapshot: Snapshot
    index: RowIndex
    key: bytes
    weights: Weights | None
    salt: str = ""
    log: tuple[Receipt, ...] = ()
    opened: Opened | None = None

    def recorded(
        self,
        rows: Checksum,
        method: str,
        notes: Sequence[str] = (),
        n_erased: int = 0,
        **facts: Any,
    ) -> tuple["Ledger", Receipt]:
        """This ledger with a receipt for its snapshot, given the checksum of that snapshot's rows.

        The receipt beside it has the figures in full, and the facts that are not logged.
        """
        salted, log = replace(self, salt=secrets.token_hex(16), opened=None), self.log
        if self.opened:
            notes = [*notes, f"upgraded the model file from format {self.opened.version}"]
        receipt = Receipt(
            sequence=len(log),
            time=datetime.now(UTC).isoformat(timespec="seconds"),
            method=method,
            n_erased=n_erased,
            n_rows=self.snapshot.preprocessor.sums.n_rows,
            kl_estimate=self.snapshot.kl_estimate,
            notes=tuple(notes),
            version=__version__,
            model_before=log[-1].model_after if log else "",
            model_after=salted.model_hash(rows),
            previous=log[-1].hash if log else "",
            hash="",
            kl_bound=float(self.snapshot.kl_bound),
            **facts,
        )
        entry = _entry(receipt)
        for key in _COARSE.keys() & entry.keys():
            entry[key] = rounded_up(entry[key], _COARSE[key])
        entry["hash"] = _entry_hash(entry)
        return replace(salted, log=(*log, Receipt(**entry))), replace(receipt, hash=entry["hash"])

    def verify(self, head: str | None = None) -> str:
        """The latest hash. Whoever can write the file can rebuild the chain, but not `head`."""
        latest, model = "", ""
        for position, entry in enumerate(self.log):
            if entry.hash != _entry_hash(_entry(entry)):
                raise VerificationError(f"entry {position} of the log has been edited")
            if (entry.sequence, entry.previous, entry.model_before) != (position, latest, model):
                raise VerificationError(
                    f"the log breaks at entry {position}: an entry was dropped, added or moved"
                )
            latest, model = entry.hash, entry.model_after
        if model != (
            self.opened.model_hash if self.opened else self.model_hash(self.index.checksum)
        ):
            cause = "it was edited, or entries were dropped"
            raise VerificationError(f"the model is not the one in the last receipt: {cause}")
        if head is not None and (given := head.strip().lower()) != latest:
            self._require_upgrade_since(given)
        return latest

    def _require_upgrade_since(self, head: str) -> None:
        """An upgrade rewrites the model, which its owner may not know. It may follow their hash."""
        earlier = [entry for entry in self.log if entry.hash == head]
        since = [entry.method for entry in self.log[earlier[0].sequence + 1 :]] if earlier else []
        if since == [UPGRADE] and needs_upgrade(earlier[0].version):
            message = (
                "the file was upgraded after that hash was noted, so the hash vouches for the log "
                "but no longer for the model; note the latest one"
            )
            warn(message)
            return
        cause = "the log was rewritten or rolled back"
        if earlier:
            cause = f"it is that of entry {earlier[0].sequence} of {len(self.log) - 1}"
        raise VerificationError(f"the given hash is not the log's latest: {cause}")

    def model_hash(self, checksum: Checksum) -> str:
        return hash_of(*self._model_parts(), checksum)

    def parts(self) -> Parts:
        header, arrays = self._model_parts()
        receipts = [_entry(receipt) for receipt in self.log]
        return header | {"receipts": receipts}, arrays | {"rows": self.index.digests}

    def _model_parts(self) -> Parts:
        header, arrays = parts_of(self.snapshot)
        network, weights = self.weights.parts() if self.weights else (None, {})
        header |= {"key": self.key.hex(), "salt": self.salt, "weights": network}
        return header, arrays | {_WEIGHTS + name: array for name, array in weights.items()}

    @classmethod
    def from_parts(cls, header: dict[str, Any], arrays: dict[str, Any]) -> "Ledger":
        """Undoes `parts`. It raises a built-in exception if they do not fit together."""
        own = {k.removeprefix(_WEIGHTS): v for k, v in arrays.items() if k.startswith(_WEIGHTS)}
        weights = Weights.from_parts(header["weights"], own) if header["weights"] else None
        log = tuple(
            Receipt(**read(entry, [*_RECEIPT, *entry.keys() & _OPTIONAL], frozen))
            for entry in header["receipts"]
        )
        index, key = RowIndex(arrays["rows"]), bytes.fromhex(header["key"])
        return cls(snapshot_of(header, arrays), index, key, weights, header["salt"], log)


def hash_of(header: dict[str, Any], arrays: dict[str, Any], checksum: Checksum) -> str:
    """Of a model's header and arrays, less its receipts and its rows, whose checksum is given."""
    digest = hashlib.sha256(json.dumps(header).encode() + checksum.tobytes())
    for name in sorted(arrays):
        digest.update(np.ascontiguousarray(arrays[name]).data)
    return digest.hexdigest()


def _entry(receipt: Receipt) -> dict[str, Any]:
    given = [key for key in _OPTIONAL if getattr(receipt, key) != getattr(Receipt, key)]
    return stored(receipt, [*_RECEIPT, *given])


def _entry_hash(entry: dict[str, Any]) -> str:
    text = json.dumps(entry | {"hash": ""}, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()
