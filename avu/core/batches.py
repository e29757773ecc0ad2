"""A network's rows, from arrays or from any iterable of batches, read once in bounded memory."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from avu.core.errors import InputError
from avu.core.rows import Rows

# Rows that are summed or sent through a network at once. One size means one compilation.
BATCH = 512
_SAMPLE_BYTES = 2**28


def batches_of(x: Any, y: Any, weights: Any) -> Iterator[Rows]:
    """Checks a user's rows, and regroups them. They keep their shapes and their types.

    Args:
        x: An array with one entry for each row. Without `y` it is an iterable of batches, each of
            which is (x, y) or (x, y, weights). It is read once, so it may be a generator.
        y, weights: Arrays with one entry for each row. A row of weight zero is left out.

    Yields:
        `BATCH` rows at a time, and then those that are left over.

    Raises:
        InputError: If a batch is malformed, is unlike the first, or holds a NaN or an infinity.
    """
    if y is None and (hasattr(x, "shape") or weights is not None or not isinstance(x, Iterable)):
        raise InputError("give the rows as arrays x and y, or as an iterable of (x, y) batches")
    waiting: list[Rows] = []
    count, form = 0, None
    for given in x if y is None else [(x, y, weights)]:
        rows = _batch(given)
        shapes = rows.x.shape[1:], rows.y.shape[1:]
        if shapes != (form := form or shapes):
            raise InputError(
                f"the first batch's x and y have rows of the shapes {form}, and a later one has "
                f"{shapes}; pad every batch alike"
            )
        for piece in rows.pieces(BATCH):
            waiting.append(_finite(piece.take(piece.weight != 0)))
            if (count := count + len(waiting[-1].y)) >= BATCH:
                whole = joined(waiting)
                yield whole.take(slice(BATCH))
                waiting, count = [whole.take(slice(BATCH, None))], count - BATCH
    if count:
        yield joined(waiting)


def _batch(given: Any) -> Rows:
    if not (isinstance(given, tuple | list) and len(given) in (2, 3)):
        raise InputError(
            f"a batch must be (x, y) or (x, y, weights), not a {type(given).__name__}; "
            "give whole arrays as two arguments, x and y"
        )
    x, y, weights = (*given, None)[:3]
    x, y = np.asarray(x), np.asarray(y)
    for name, part in ("x", x), ("y", y):
        if not (part.ndim and (part.dtype == bool or jax.dtypes.issubdtype(part.dtype, np.number))):
            raise InputError(
                f"{name} must be an array of numbers with an entry for each row, as in {name}[:1]"
            )
    weight = np.ones(len(x)) if weights is None else np.asarray(weights, np.float64)
    if len(y) != len(x) or weight.shape != (len(x),):
        raise InputError(f"x has {len(x)} rows, so y and any weights must have as many")
    if not np.all((weight >= 0) & (weight < np.inf)):
        raise InputError(
            "a network's weights must be finite, and it cannot learn rows of weight -1"
        )
    return Rows(x, y, np.zeros(len(x)), weight)


def _finite(rows: Rows) -> Rows:
    if not (np.isfinite(rows.x).all() and np.isfinite(rows.y).all()):
        raise InputError("a row holds a NaN or an infinity")
    return rows


def joined(parts: list[Rows]) -> Rows:
    """Puts batches one after another."""
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)


def filled(rows: Rows) -> Rows:
    """Pads to `BATCH` rows with copies of weight zero, since zeros need not be valid inputs."""
    at = np.arange(BATCH)
    more = rows.take(at % len(rows.y))
    return more._replace(weight=more.weight * (at < len(rows.y)))


class Reservoir:
    """A uniform sample of the rows that it is shown, of at most `most` rows and about 256 MB."""

    def __init__(self, most: int | float = np.inf) -> None:
        self._most, self._rng = most, np.random.default_rng(0)
        self._parts: list[Rows] = []
        self._count = 0

    def add(self, rows: Rows) -> None:
        # The rows with the least random keys are the sample. Their offsets hold the keys.
        self._parts.append(rows._replace(offset=self._rng.random(len(rows.y))))
        self._most = min(self._most, max(BATCH, _SAMPLE_BYTES // (rows.x[0].nbytes + 32)))
        self._count += len(rows.y)
        if self._count > 1.5 * self._most:
            self._parts, self._count = [self.rows], int(self._most)

    @property
    def rows(self) -> Rows:
        """The sample, in a random order."""
        whole = joined(self._parts)
        return whole.take(np.argsort(whole.offset)[: int(self._most)])
