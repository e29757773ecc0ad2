"""Recognises the rows that are still in a model, by keyed hashes."""

import hashlib
from collections import Counter
from collections.abc import Iterable

import numpy as np
from jaxtyping import Shaped, UInt64

from avu.core.arrays import Positions
from avu.core.rows import Rows
from avu.errors import InputError
from avu.fitted.frame import canonical
from avu.tables.schema import Schema
from avu.tables.table import Column, Table

Digests = Shaped[np.ndarray, " n"]
Checksum = UInt64[np.ndarray, "3"]

# Part of the file's format. The ID's hash groups rows, and the longer one tells them apart.
_ID_BYTES, _ROW_BYTES = 8, 16
DIGEST = np.dtype(f"S{_ID_BYTES + _ROW_BYTES}")
NOT_IN_MODEL = "not in the model"
_FLOAT32 = (
    "A float32 value changes on its way through a CSV file, so give each column the type that it "
    "was fitted with, in a frame or a Parquet file"
)


def id_digest(key: bytes, name: bytes) -> bytes:
    return hashlib.blake2b(name, key=key, digest_size=_ID_BYTES).digest()


def row_digests(key: bytes, schema: Schema, table: Table, rows: Rows) -> Digests:
    """A hash of each row's ID, then one of its ID and values, so an ID's rows sort together."""
    # A level is hashed by its name, since its column moves when another level disappears.
    trials = [] if rows.known is None else [rows.known]
    numbers = canonical(np.column_stack([rows.y, rows.offset, rows.x[:, 1:], *trials])).view("<u8")
    kept = [0, 1, *[-1] * len(trials)]
    for name, (start, stop) in schema.spans.items():
        if (levels := schema.features[name]) is not None:
            block = rows.x[:, start:stop]
            codes = block[:, 0].astype(int) if name in schema.coded else block.argmax(1)
            used, places = np.unique(codes, return_inverse=True)
            names = (id_digest(key, levels[code].encode(errors="replace")) for code in used)
            numbers[:, start + 1], stop = np.frombuffer(b"".join(names), "<u8")[places], start + 1
        kept.extend(range(start + 1, stop + 1))
    content, width, ids = numbers.take(kept, 1).tobytes(), 8 * len(kept), schema.ids(table)
    of_id, of_row = (hashlib.blake2b(key=key, digest_size=n).copy for n in (_ID_BYTES, _ROW_BYTES))
    digests = bytearray()
    for i, text in enumerate([""] * len(numbers) if ids is None else ids):
        owner, first, second = text.encode(errors="surrogatepass"), of_id(), of_row()
        first.update(owner)
        second.update(content[i * width : (i + 1) * width] + owner)
        digests += first.digest() + second.digest()
    return np.frombuffer(digests, DIGEST)


def checksum(digests: Digests) -> Checksum:
    """A hash of a set of rows that can be downdated: their sum, in wrapping 64-bit lanes."""
    lanes = np.ascontiguousarray(digests).view("<u8").reshape(-1, DIGEST.itemsize // 8)
    return lanes.sum(0, dtype="<u8")


class RowIndex:
    """A sorted array of hashes, one for each row, so that a request takes logarithmic time."""

    def __init__(self, digests: Digests):
        self._digests = np.sort(digests, kind="stable")
        self._present = np.ones(len(digests), bool)
        self.checksum = checksum(digests)

    @classmethod
    def of(cls, key: bytes, schema: Schema, parts: Iterable[tuple[Table, Rows]]) -> "RowIndex":
        digests = np.concatenate([row_digests(key, schema, *part) for part in parts])
        digests.sort()  # in place, and quicker than the stable sort, which suits sorted input
        return cls(digests)

    @property
    def digests(self) -> Digests:
        """What is stored. It is the same whether or not an erased row was ever there."""
        return self._digests if self._present.all() else self._digests[self._present]

    def locate(self, digests: Digests, table: Table, ids: Column | None) -> Positions:
        """A distinct position for each row, or a refusal of the whole request."""
        starts = self._digests.searchsorted(digests)
        firsts = np.minimum(starts, len(self._digests) - 1)
        found = (self._digests[firsts] == digests) & self._present[firsts]
        if found.all() and len(set(firsts.tolist())) == len(firsts):
            return firsts
        ends = self._digests.searchsorted(digests, "right")
        used: Counter[int] = Counter()
        positions = np.empty(len(digests), int)
        for row, (start, end) in enumerate(zip(starts, ends, strict=True)):
            copies = np.flatnonzero(self._present[start:end])
            if used[start] >= len(copies):
                who = table.where(row) + ("" if ids is None else f" (ID {ids[row]!r})")
                cause = "it was never there, is already erased, or differs from the fitted row"
                if len(copies):
                    cause = "the table repeats it more often than the model holds it"
                elif self.holds_id(digests[row][:_ID_BYTES]):
                    cause += f". {_FLOAT32}"
                raise InputError(f"{who} is {NOT_IN_MODEL}: {cause}. Nothing was changed")
            positions[row] = start + copies[used[start]]
            used[start] += 1
        return positions

    def others_with_same_id(self, positions: Positions) -> int:
        """How many rows would stay under the IDs of these rows."""
        ids = self._digests.view("<u8")[:: DIGEST.itemsize // 8]
        if not (ids[(positions + [[-1], [1]]) % len(ids)] == ids[positions]).any():
            return 0
        prefixes = np.unique(self._digests[positions].astype(f"S{_ID_BYTES}"))
        return self._count_under(prefixes) - len(positions)

    def holds_id(self, digest: bytes) -> bool:
        return self._count_under(np.array([digest], f"S{_ID_BYTES}")) > 0

    def _count_under(self, prefixes: Digests) -> int:
        tops = [prefix.ljust(_ID_BYTES, b"\0") + b"\xff" * _ROW_BYTES for prefix in prefixes]
        starts = self._digests.searchsorted(prefixes.astype(DIGEST))
        ends = self._digests.searchsorted(np.array(tops, DIGEST), "right")
        return sum(int(self._present[a:b].sum()) for a, b in zip(starts, ends, strict=True))

    def remove(self, positions: Positions) -> None:
        self.checksum = self.checksum - checksum(self._digests[positions])
        self._present[positions] = False
