"""The whole content of a model file, and the hash-chained log of what was done to it."""

import hashlib
import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

import numpy as np

from avu.core.arrays import Array
from avu.errors import VerificationError
from avu.fitted.frame import ColumnSums, Frame, Settings, Snapshot, kl_estimate
from avu.fitted.row_index import DIGEST, RowIndex
from avu.models.catalogue import Custom
from avu.models.model import Higher, Model
from avu.models.numpyro_tracing import Layout
from avu.tables.schema import Schema
from avu.unlearners.amortized import Weights
from avu.unlearners.policy import Drift
from avu.unlearners.sketch import Sketch
from avu.unlearners.state import State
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


Parts = tuple[dict[str, Any], dict[str, Any]]
_WEIGHTS = "weights/"


@dataclass(frozen=True)
class Ledger:
    """`key` keys the row hashes. `salt` goes into the model's hash and is replaced by every
    update, so that an old hash in the log cannot confirm a guess at an erased row.
    """

    state: Snapshot
    index: RowIndex
    key: bytes
    weights: Weights | None
    salt: str = ""
    log: tuple[Receipt, ...] = ()

    def recorded(
        self, method: str, n_erased: int, notes: Sequence[str], checksum: Array
    ) -> "Ledger":
        """This ledger with a receipt for its state, given the checksum of that state's rows."""
        salted = replace(self, salt=secrets.token_hex(16))
        n_rows, estimate = self.state.frame.sums.n_rows, kl_estimate(self.state)
        receipt = next_receipt(
            self.log, method, n_erased, n_rows, estimate, notes, salted.model_hash(checksum)
        )
        return replace(salted, log=(*self.log, receipt))

    def model_hash(self, checksum: Array) -> str:
        header, arrays = self._model_parts()
        digest = hashlib.sha256(json.dumps(header).encode() + checksum.tobytes())
        for name in sorted(arrays):
            digest.update(np.ascontiguousarray(arrays[name]).data)
        return digest.hexdigest()

    def parts(self) -> Parts:
        header, arrays = self._model_parts()
        return {**header, "receipts": list(map(logged, self.log))}, {
            **arrays,
            "rows": self.index.digests,
        }

    def _model_parts(self) -> Parts:
        frame, statistic = self.state.frame, self.state.statistic
        network, weights = self.weights.parts() if self.weights else (None, {})
        header: dict[str, Any] = {
            "settings": vars(frame.settings),
            "schema": vars(frame.schema),
            "sums": {name: list(map(hex, sums)) for name, sums in vars(frame.sums).items()},
            "class_counts": frame.class_counts,
            "drift": self.state.drift,
            "key": self.key.hex(),
            "salt": self.salt,
            "weights": network,
        }
        arrays = {"mean": statistic.mean, "precision": statistic.precision}
        if frame.program:
            header["program"] = frame.program.layout._asdict()
        if isinstance(frame.model, Custom):
            header["likelihood"] = {"target": frame.model.target, "probe": frame.model.probe}
        if self.state.draws is not None:
            arrays["draws"] = self.state.draws
        if isinstance(statistic.higher, Sketch):
            arrays |= statistic.higher.packed()
        elif statistic.higher:
            arrays |= statistic.higher._asdict()
        return header, arrays | {_WEIGHTS + name: array for name, array in weights.items()}

    @classmethod
    def from_parts(cls, header: dict[str, Any], arrays: dict[str, Any]) -> "Ledger":
        """Raises a built-in exception if the parts do not fit together."""
        sums = ColumnSums(
            **{name: tuple(int(text, 16) for text in part) for name, part in header["sums"].items()}
        )
        frame = Frame(
            Settings(**header["settings"]),
            Schema(**header["schema"]),
            sums,
            tuple(header["class_counts"]),
            _without_code(header),
        )
        higher: Higher | Sketch | None = Sketch.unpacked(arrays) if "slices" in arrays else None
        if "third" in arrays:
            higher = Higher(arrays["third"], arrays["fourth_trace"])
        statistic = State(
            np.array(float(sums.n_rows)),
            frame.prior,
            arrays["precision"],
            arrays["mean"],
            higher,
            1.0,
        )
        _check_shapes(frame, statistic, arrays["rows"], arrays.get("draws"))
        weights = None
        if header["weights"]:
            own = {
                name.removeprefix(_WEIGHTS): array
                for name, array in arrays.items()
                if name.startswith(_WEIGHTS)
            }
            weights = Weights.from_parts(header["weights"], own)
        log = tuple(
            Receipt(**{**entry, "notes": tuple(entry["notes"])}) for entry in header["receipts"]
        )
        state = Snapshot(frame, statistic, Drift(*map(float, header["drift"])), arrays.get("draws"))
        return cls(
            state,
            RowIndex(arrays["rows"]),
            bytes.fromhex(header["key"]),
            weights,
            header["salt"],
            log,
        )


def _without_code(header: dict[str, Any]) -> Model | None:
    if own := header.get("likelihood"):
        name, probe = header["settings"]["model"], tuple(own["probe"])
        return Custom(likelihood=None, name=name, target=own["target"], probe=probe)
    if "program" not in header:
        return None
    from avu.models.numpyro_program import Program  # NumPyro is slow to import

    return Program(None, Layout.from_json(header["program"]))


def _check_shapes(frame: Frame, statistic: State, digests: Array, draws: Array | None) -> None:
    size = len(frame.names)
    if draws is not None and (draws.shape[2:] != (size,) or not np.isfinite(draws).all()):
        raise ValueError("the draws have the wrong shape or values")
    parts, higher = [(statistic.mean, 1), (statistic.precision, 2)], statistic.higher
    if isinstance(higher, Sketch):
        parts += [(higher.scale, 0), (higher.trace, 1), (higher.fourth_trace, 2)]
    elif higher:
        parts += [(higher.third, 3), (higher.fourth_trace, 2)]
    for part, rank in parts:
        if part.shape != (size,) * rank or part.dtype != np.float64 or not np.isfinite(part).all():
            raise ValueError("an array has the wrong shape or values")
    if (
        digests.dtype != DIGEST
        or digests.shape != (frame.sums.n_rows,)
        or frame.prior.mean.size != size
    ):
        raise ValueError("the sums do not match the rows")
    frame.require_fittable("it has", "")
    np.linalg.cholesky(statistic.precision)
    frame.sums.moments()
