"""The whole content of a model file, and the hash-chained log of what was done to it."""

import hashlib
import json
import math
import secrets
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np

from avu.core.digits import rounded_up
from avu.core.errors import AvuWarning, VerificationError
from avu.mode.proof import gaussian_epsilon
from avu.models.catalogue import Custom
from avu.models.expectations import DenseThirdOrder
from avu.models.family import Family
from avu.models.groups import Arrow, GroupedThird
from avu.statistics.estimate import AccumulatedError
from avu.statistics.sketch import Sketch
from avu.statistics.state import State
from avu.store.at_mode import AtMode
from avu.store.preprocessor import Preprocessor, Snapshot
from avu.store.row_index import DIGEST, Checksum, Digests, RowIndex
from avu.store.settings import Settings
from avu.store.sums import UNIT, ColumnSums, CrossProducts
from avu.tables.schema import Schema
from avu.unlearners.amortized import Weights
from avu.version import __version__

# A JSON header, and named arrays.
Parts = tuple[dict[str, Any], dict[str, Any]]


def _keys(names: str) -> dict[str, str]:
    return {name: name for name in names.split()}


# The file's schema, with `_model_parts`. Each table maps a stored key to the attribute that it
# holds. The hashes in users' files cover the keys and their order, so neither may change: after a
# rename, add `| {"key": "attribute"}`. A field that is not listed is not stored.
_RECEIPT = _keys(
    "sequence time method n_erased n_rows kl_estimate notes version "
    "model_before model_after previous hash"
)
_SETTINGS = _keys("model prior_scale standardize statistic")
_SCHEMA = _keys("target features classes numeric_target id offset missing")
# These are stored only where they are not at their defaults.
_LATER = {
    "receipt": _keys("kl_bound reference n_skipped n_added n_changed certified_kl"),
    "settings": _keys("at_mode noise intercept_scale scales_indicators"),
    "schema": _keys(
        "trials widths coded weights gappy formula computed rules drops_tails kinds orders"
    ),
    "program": _keys("row_plates integrated ranges grouping own responses"),
}
_SUMS = _keys("first second")
_ACCUMULATED = _keys("steps shift gradient noise noise_slope levels distance heading")
_LIKELIHOOD = _keys("target probe")
_PROGRAM = _keys(
    "width arguments conditioned observed temperature latents derived centre curvature "
    "row_rank prior_rank fingerprint"
)
# These are stored as lists of their values.
_ARGUMENT = _keys("name kind start stop")
_LATENT = _keys("name shape free_shape prefix")
_SITES = {"arguments": _ARGUMENT, "conditioned": _ARGUMENT, "latents": _LATENT}
# These are arrays.
_CUBIC = _keys("third fourth_trace")
_SKETCH = _keys("order slices scale trace fourth_trace")
_GROUPED = ("shared_third", "own_third", "shared_fourth", "own_fourth")
_WEIGHTS = "weights/"
# The significant digits that the log keeps. In full, these figures would confirm a guess at a row.
_COARSE = {"kl_estimate": 1, "kl_bound": 1, "certified_kl": 2}
# The method of a receipt that records only an upgrade, and the version whose files need one.
UPGRADE, _BEFORE_UPGRADES = "upgrade", "0.1.0"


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

    state: Snapshot | AtMode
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
        """This ledger with a receipt for its state, given the checksum of that state's rows.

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
            n_rows=self.state.preprocessor.sums.n_rows,
            kl_estimate=self.state.kl_estimate,
            notes=tuple(notes),
            version=__version__,
            model_before=log[-1].model_after if log else "",
            model_after=salted.model_hash(rows),
            previous=log[-1].hash if log else "",
            hash="",
            kl_bound=float(self.state.kl_bound),
            **facts,
        )
        entry = _stored(receipt, _RECEIPT, "receipt")
        for key in _COARSE.keys() & entry.keys():
            entry[key] = rounded_up(entry[key], _COARSE[key])
        entry["hash"] = _entry_hash(entry)
        return replace(salted, log=(*log, Receipt(**entry))), replace(receipt, hash=entry["hash"])

    def verify(self, head: str | None = None) -> str:
        """The latest hash. Whoever can write the file can rebuild the chain, but not `head`."""
        latest, model = "", ""
        for position, entry in enumerate(self.log):
            if entry.hash != _entry_hash(_stored(entry, _RECEIPT, "receipt")):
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
        if since == [UPGRADE] and earlier[0].version == _BEFORE_UPGRADES:
            message = (
                "the file was upgraded after that hash was noted, so the hash vouches for the log "
                "but no longer for the model; note the latest one"
            )
            warnings.warn(message, AvuWarning, stacklevel=4)
            return
        cause = "the log was rewritten or rolled back"
        if earlier:
            cause = f"it is that of entry {earlier[0].sequence} of {len(self.log) - 1}"
        raise VerificationError(f"the given hash is not the log's latest: {cause}")

    def model_hash(self, checksum: Checksum) -> str:
        return hash_of(*self._model_parts(), checksum)

    def parts(self) -> Parts:
        header, arrays = self._model_parts()
        receipts = [_stored(receipt, _RECEIPT, "receipt") for receipt in self.log]
        return header | {"receipts": receipts}, arrays | {"rows": self.index.digests}

    def _model_parts(self) -> Parts:
        preprocessor, accumulated = (
            self.state.preprocessor,
            _stored(self.state.statistic.accumulated, _ACCUMULATED),
        )
        network, weights = self.weights.parts() if self.weights else (None, {})
        header: dict[str, Any] = {
            "settings": _stored(preprocessor.settings, _SETTINGS, "settings"),
            "schema": _stored(preprocessor.schema, _SCHEMA, "schema"),
            "sums": _in_hex(preprocessor.sums),
            "class_counts": preprocessor.class_counts,
            "accumulated": {
                key: np.asarray(own, float).tolist() for key, own in accumulated.items()
            },
            "key": self.key.hex(),
            "salt": self.salt,
            "weights": network,
        }
        if preprocessor.product_sums:
            header["product_sums"] = _in_hex(preprocessor.product_sums)
        if preprocessor.non_binary:
            header["non_binary"] = preprocessor.non_binary
        if preprocessor.cross_products:
            header["cross_products"] = preprocessor.cross_products.packed()
        if isinstance(self.state, AtMode):
            own, arrays = self.state.parts()
            return header | own, arrays
        statistic = self.state.statistic
        arrays = {"mean": statistic.mean, "precision": statistic.precision}
        if preprocessor.program:
            header["program"] = program = _stored(preprocessor.program.layout, _PROGRAM, "program")
            header |= {"tallies": preprocessor.tallies} if preprocessor.tallies else {}
            for key, keys in _SITES.items():
                program[key] = [_listed(site, keys) for site in program[key]]
        if isinstance(preprocessor.model, Custom):
            header["likelihood"] = _stored(preprocessor.model, _LIKELIHOOD)
        if self.state.draws is not None:
            arrays["draws"] = self.state.draws
        if isinstance(statistic.higher, Sketch):
            packed = statistic.higher.packed()
            arrays |= {key: packed[name] for key, name in _SKETCH.items()}
        elif isinstance(statistic.higher, GroupedThird):
            arrays |= dict(
                zip(_GROUPED, (*statistic.higher.third, *statistic.higher.fourth), strict=True)
            )
        elif statistic.higher:
            arrays |= _stored(statistic.higher, _CUBIC)
        return header, arrays | {_WEIGHTS + name: array for name, array in weights.items()}

    @classmethod
    def from_parts(cls, header: dict[str, Any], arrays: dict[str, Any]) -> "Ledger":
        """Raises a built-in exception if the parts do not fit together."""
        sums, products = (
            ColumnSums(n_rows=len(arrays["rows"]), **_fields(header[key], _SUMS, _from_hex))
            if key in header
            else None
            for key in ("sums", "product_sums")
        )
        if sums is None:
            raise KeyError("sums")
        preprocessor = Preprocessor(
            Settings(**_fields(header["settings"], _SETTINGS, later="settings")),
            Schema(**_fields(header["schema"], _SCHEMA, later="schema")),
            sums,
            tuple(header["class_counts"]),
            _without_code(header),
            {key: tuple(counts) for key, counts in header.get("tallies", {}).items()},
            products,
            tuple(header.get("non_binary", ())),
        )
        if texts := header.get("cross_products"):
            preprocessor = replace(
                preprocessor,
                cross_products=CrossProducts.unpacked(texts, preprocessor.n_columns + 1),
            )
        _check_preprocessor(preprocessor, arrays["rows"])
        read = AtMode.from_parts if preprocessor.settings.at_mode else _snapshot
        state = read(preprocessor, _accumulated(header["accumulated"]), header, arrays)
        own = {k.removeprefix(_WEIGHTS): v for k, v in arrays.items() if k.startswith(_WEIGHTS)}
        weights = Weights.from_parts(header["weights"], own) if header["weights"] else None
        log = tuple(Receipt(**_fields(e, _RECEIPT, _frozen, "receipt")) for e in header["receipts"])
        key = bytes.fromhex(header["key"])
        return cls(state, RowIndex(arrays["rows"]), key, weights, header["salt"], log)


def hash_of(header: dict[str, Any], arrays: dict[str, Any], checksum: Checksum) -> str:
    """Of a model's header and arrays, less its receipts and its rows, whose checksum is given."""
    digest = hashlib.sha256(json.dumps(header).encode() + checksum.tobytes())
    for name in sorted(arrays):
        digest.update(np.ascontiguousarray(arrays[name]).data)
    return digest.hexdigest()


def _in_hex(sums: ColumnSums) -> dict[str, list[str]]:
    return {key: list(map(hex, totals)) for key, totals in _stored(sums, _SUMS).items()}


def _from_hex(totals: list[str]) -> tuple[int, ...]:
    return tuple(int(total, 16) for total in totals)


def _entry_hash(entry: dict[str, Any]) -> str:
    text = json.dumps(entry | {"hash": ""}, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def _stored(source: Any, keys: dict[str, str], later: str = "") -> dict[str, Any]:
    stored = {key: getattr(source, name) for key, name in keys.items()}
    defaults = getattr(source, "_field_defaults", None)
    for key, name in _LATER.get(later, {}).items():
        default = defaults.get(name) if defaults else getattr(type(source), name, {})
        if (value := getattr(source, name)) != default:
            stored[key] = value
    return stored


def _listed(source: Any, keys: dict[str, str]) -> list[Any]:
    return list(_stored(source, keys).values())


def _fields(
    stored: Any,
    keys: dict[str, str],
    read: Callable[[Any], Any] = lambda value: value,
    later: str = "",
) -> dict[str, Any]:
    """The inverse of `_stored` and `_listed`, with each value passed through `read`."""
    keys = keys | {key: name for key, name in _LATER.get(later, {}).items() if key in stored}
    values = stored if isinstance(stored, list) else [stored[key] for key in keys]
    return dict(zip(keys.values(), map(read, values), strict=True))


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _accumulated(stored: dict[str, Any]) -> AccumulatedError:
    fields, blank = _fields(stored, _ACCUMULATED), AccumulatedError.of_fit(0.0)._asdict()
    return AccumulatedError(
        **{name: np.array(own, float).reshape(blank[name].shape) for name, own in fields.items()}
    )


def _snapshot(
    preprocessor: Preprocessor,
    accumulated: AccumulatedError,
    header: dict[str, Any],
    arrays: dict[str, Any],
) -> Snapshot:
    higher: DenseThirdOrder | Sketch | GroupedThird | None = None
    if "slices" in arrays:
        higher = Sketch.unpacked(_fields(arrays, _SKETCH))
    elif _GROUPED[0] in arrays:
        higher = _grouped(preprocessor, [arrays[key] for key in _GROUPED])
    elif "third" in arrays:
        higher = DenseThirdOrder(**_fields(arrays, _CUBIC))
    stored = (
        np.array(preprocessor.total_weight),
        preprocessor.prior,
        arrays["precision"],
        arrays["mean"],
        higher,
    )
    state = Snapshot(
        preprocessor, State(*stored, 1.0, accumulated=accumulated), arrays.get("draws")
    )
    _check_shapes(state)
    return state


def _grouped(preprocessor: Preprocessor, parts: list[np.ndarray]) -> GroupedThird:
    if not (preprocessor.program and (groups := preprocessor.program.sparse)):
        raise ValueError("the model has no groups")
    (k, b), g = groups.own.shape, len(groups.shared)
    if [part.shape for part in parts] != [(g, g, g), (k, b, g + b, g + b), (g, g), (k, b, g + b)]:
        raise ValueError("an array has the wrong shape")
    return GroupedThird(groups, Arrow(*parts[:2]), Arrow(*parts[2:]))


def _without_code(header: dict[str, Any]) -> Family | None:
    if own := header.get("likelihood"):
        name = header["settings"]["model"]
        return Custom(likelihood=None, name=name, **_fields(own, _LIKELIHOOD, _frozen))
    if "program" not in header:
        return None
    from avu.models.numpyro_program import Program  # NumPyro is slow to import
    from avu.models.numpyro_tracing import Argument, Latent, Layout

    stored = dict(header["program"])
    for key, keys in _SITES.items():
        kind = Latent if keys is _LATENT else Argument
        stored[key] = [kind(**_fields(site, keys, _frozen)) for site in stored[key]]
    return Program(None, Layout(**_fields(stored, _PROGRAM, _frozen, "program")))


def _check_preprocessor(preprocessor: Preprocessor, digests: Digests) -> None:
    found = digests.dtype, digests.shape, len(preprocessor.names)
    counted = preprocessor.schema.weights or preprocessor.sums.first[0] == len(digests) * UNIT
    if not counted or found != (DIGEST, (preprocessor.sums.n_rows,), preprocessor.n_parameters):
        raise ValueError("the sums do not match the rows")
    preprocessor.require_fittable("it has", "")
    preprocessor.sums.moments()


def _check_shapes(state: Snapshot) -> None:
    statistic, draws, size = state.statistic, state.draws, state.preprocessor.n_parameters
    if draws is not None and (draws.shape[2:] != (size,) or not np.isfinite(draws).all()):
        raise ValueError("the draws have the wrong shape or values")
    parts, higher = [(statistic.mean, 1), (statistic.precision, 2)], statistic.higher
    if isinstance(higher, Sketch):
        parts += [(higher.scale, 0), (higher.trace, 1), (higher.fourth_trace, 2)]
    elif isinstance(higher, DenseThirdOrder):
        parts += [(higher.third, 3), (higher.fourth_trace, 2)]
    for part, rank in parts:
        if part.shape != (size,) * rank or part.dtype != np.float64 or not np.isfinite(part).all():
            raise ValueError("an array has the wrong shape or values")
    np.linalg.cholesky(statistic.precision)
