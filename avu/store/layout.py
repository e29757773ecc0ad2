"""Converts a stored model to and from the header and arrays of its file.

Each kind of snapshot adds arrays of its own. A receipt's hash covers the header's keys and their
order. So a change to either needs a new version of the format, and a step in `migrations`.
"""

from collections.abc import Callable, Sequence
from dataclasses import asdict, fields, replace
from typing import Any

import numpy as np

from avu.models.catalogue import Custom
from avu.models.family import Family
from avu.statistics.estimate import AccumulatedError
from avu.store.adopted import Adopted
from avu.store.crossed import CrossedSnapshot
from avu.store.fitting import snapshot_type
from avu.store.group_sizes import GroupSizes
from avu.store.grouping import MixedPreprocessor
from avu.store.in_blocks import InBlocks
from avu.store.pools import Pools
from avu.store.preprocessor import Preprocessor
from avu.store.row_index import DIGEST, Digests
from avu.store.settings import Settings
from avu.store.snapshot import Parts, Snapshot
from avu.store.sums import UNIT, ColumnSums, CrossProducts
from avu.tables.group_terms import GroupTerm
from avu.tables.schema import Schema

# Only an adopted model has the key `adopted`.
_SETTINGS = [own.name for own in fields(Settings) if own.name != "adopted"]
# What is `due` is settled before a request ends. Only a mixed model has the key `groups`.
_SCHEMA = [own.name for own in fields(Schema) if own.name not in ("due", "groups")]
_SUMS, _LIKELIHOOD = ("first", "second"), ("target", "probe")


def snapshot_parts(snapshot: Snapshot) -> Parts:
    """Gives a snapshot as a JSON header and named arrays."""
    prep, accumulated = snapshot.preprocessor, snapshot.state.accumulated
    own, arrays = snapshot.parts()
    assert accumulated is not None
    errors = {key: np.asarray(part, float).tolist() for key, part in accumulated._asdict().items()}
    header: dict[str, Any] = {
        "settings": stored(prep.settings, _SETTINGS),
        "schema": stored(prep.schema, _SCHEMA),
        "sums": _in_hex(prep.sums),
        "product_sums": prep.product_sums and _in_hex(prep.product_sums),
        "cross_products": prep.cross_products and prep.cross_products.packed(),
        "class_counts": prep.class_counts,
        "non_binary": prep.non_binary,
        "tallies": prep.tallies,
        "program": prep.program and prep.program.layout._asdict(),
        "likelihood": stored(prep.model, _LIKELIHOOD) if isinstance(prep.model, Custom) else None,
        "accumulated": errors,
    }
    if isinstance(prep, MixedPreprocessor):
        pools = prep.pools and [(key, own.packed()) for key, own in prep.pools.sums.items()]
        header["groups"] = {
            "terms": prep.schema.groups,
            "integrated": prep.integrated,
            "centres": prep.centres,
            "pools": pools,
        }
        arrays |= {f"groups/{i}": np.array(sizes, float) for i, sizes in enumerate(prep.groups)}
    adopted = prep.settings.adopted
    return header | own | ({"adopted": asdict(adopted)} if adopted else {}), arrays


def snapshot_of(header: dict[str, Any], arrays: dict[str, Any]) -> Snapshot:
    """Undoes `snapshot_parts`. It raises a built-in exception if the parts do not fit together."""
    digests, products = arrays["rows"], header["product_sums"]
    adopted = Adopted(**header["adopted"]) if "adopted" in header else None
    prep = Preprocessor(
        Settings(**read(header["settings"], _SETTINGS), adopted=adopted),
        Schema(**read(header["schema"], _SCHEMA)),
        _from_hex(header["sums"], len(digests)),
        tuple(header["class_counts"]),
        _without_code(header),
        read(header["tallies"], header["tallies"], frozen),
        products and _from_hex(products, len(digests)),
        tuple(header["non_binary"]),
    )
    if texts := header["cross_products"]:
        prep = replace(prep, cross_products=CrossProducts.unpacked(texts, prep.n_columns + 1))
    if "groups" in header:
        prep = _with_groups(prep, header["groups"], arrays)
    _check(prep, digests)
    blank = AccumulatedError.of_fit(0.0)._asdict().items()
    sums = (np.array(header["accumulated"][key], float).reshape(part.shape) for key, part in blank)
    # A request that drops a category can make a model small enough for its whole Hessian.
    kind = InBlocks if "blocks" in arrays else snapshot_type(prep.settings.at_mode)
    kind = CrossedSnapshot if isinstance(prep, MixedPreprocessor) and prep.model.kept else kind
    return kind.from_parts(prep, AccumulatedError(*sums), (header, arrays))


def stored(source: Any, keys: Sequence[str]) -> dict[str, Any]:
    """Gives these attributes of an object, for a header."""
    return {key: getattr(source, key) for key in keys}


def read(
    header: Any, keys: Sequence[str], convert: Callable[[Any], Any] = lambda own: own
) -> dict[str, Any]:
    """Gives these keys of a header, as arguments for a constructor."""
    return {key: convert(header[key]) for key in keys}


def frozen(value: Any) -> Any:
    """Turns JSON's lists back into tuples."""
    return tuple(map(frozen, value)) if isinstance(value, list) else value


def _in_hex(sums: ColumnSums) -> dict[str, list[str]]:
    return {key: list(map(hex, getattr(sums, key))) for key in _SUMS}


def _from_hex(header: Any, n_rows: int) -> ColumnSums:
    sums = read(header, _SUMS, lambda totals: tuple(int(total, 16) for total in totals))
    return ColumnSums(n_rows=n_rows, **sums)


def _without_code(header: dict[str, Any]) -> Family | None:
    if own := header["likelihood"]:
        name = header["settings"]["model"]
        return Custom(likelihood=None, name=name, **read(own, _LIKELIHOOD, frozen))
    if not header["program"]:
        return None
    from avu.models.numpyro_program import Program  # NumPyro is slow to import
    from avu.models.numpyro_tracing import Argument, Latent, Layout

    layout = read(header["program"], Layout._fields, frozen)
    for key, kind in {"arguments": Argument, "conditioned": Argument, "latents": Latent}.items():
        layout[key] = tuple(map(kind._make, layout[key]))  # type: ignore[attr-defined]
    return Program(None, Layout(**layout))


def _with_groups(prep: Preprocessor, header: Any, arrays: dict[str, Any]) -> MixedPreprocessor:
    terms = tuple(map(GroupTerm._make, header["terms"]))
    tables = [arrays[f"groups/{i}"] for i in range(len({term.factor for term in terms}))]
    groups = tuple(GroupSizes(codes, sizes.astype(int)) for codes, sizes in tables)
    if any(own.sizes.sum() != prep.sums.n_rows for own in groups):
        raise ValueError("the groups do not match the rows")
    given = stored(
        replace(prep, schema=replace(prep.schema, groups=terms)), [own.name for own in fields(prep)]
    )
    mixed = MixedPreprocessor(
        **given, groups=groups, **read(header, ("integrated", "centres"), frozen)
    )
    if not header["pools"]:
        return mixed
    width = 1 + mixed.model.factors[0].size * (mixed.n_columns + 1)
    sums = {tuple(key): CrossProducts.unpacked(texts, width) for key, texts in header["pools"]}
    return replace(mixed, pools=Pools(sums))


def _check(prep: Preprocessor, digests: Digests) -> None:
    found = digests.dtype, digests.shape, len(prep.names)
    counted = prep.schema.weights or prep.sums.first[0] == len(digests) * UNIT
    if not counted or found != (DIGEST, (prep.sums.n_rows,), prep.n_parameters):
        raise ValueError("the sums do not match the rows")
    prep.require_fittable("it has", "")
    prep.sums.moments()
