"""The whole content of a model file, and its hash."""

import hashlib
import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from avu.certificates.drift import Drift
from avu.models.base import Higher, Model
from avu.models.custom import Custom
from avu.programs.layout import Layout
from avu.statistics.sketch import Sketch
from avu.statistics.statistic import Statistic
from avu.stored.downdate import kl_estimate
from avu.stored.receipts import Receipt, logged, next_receipt
from avu.stored.row_index import DIGEST, RowIndex
from avu.stored.state import Frame, Settings, State
from avu.stored.sums import ColumnSums
from avu.tables.schema import Schema
from avu.unlearners.weights import Weights
from avu.values.precision import Array

Parts = tuple[dict[str, Any], dict[str, Any]]
_WEIGHTS = "weights/"


@dataclass(frozen=True)
class Ledger:
    """`key` keys the row hashes. `salt` goes into the model's hash and is replaced by every
    update, so that an old hash in the log cannot confirm a guess at an erased row.
    """

    state: State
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
        statistic = Statistic(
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
        state = State(frame, statistic, Drift(*map(float, header["drift"])), arrays.get("draws"))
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
    from avu.programs.model import Program  # NumPyro is slow to import

    return Program(None, Layout.from_json(header["program"]))


def _check_shapes(frame: Frame, statistic: Statistic, digests: Array, draws: Array | None) -> None:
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
