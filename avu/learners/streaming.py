"""Gaussian variational inference on rows that are read a block at a time, over all devices."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from avu.core.arrays import Matrix, Vector
from avu.core.compilation import compiled, either
from avu.core.devices import concurrently, resident
from avu.core.gaussian import Gaussian
from avu.core.rows import CHUNK, Rows, padded_size
from avu.learners.learner import Fit
from avu.learners.variational import (
    FreeEnergy,
    Search,
    Variational,
    accept_or_reject,
    begin,
    energy_of,
    narrow_start,
    propose,
)
from avu.models.expectations import Moments, block_moments
from avu.models.family import Family

# A block takes at most 16 MB.
_BLOCK_CELLS, _BLOCK_ROWS = 2**21, 16 * CHUNK
# A table of more than 128 MB is read again on every pass.
_RESIDENT_CELLS = 2**24
# Chosen by hand. From so many blocks to a device, a fit to one costs less than a pass over all.
# With so many rows for each parameter, it also comes near.
_LONG, _TALL = 8, 50


class Blocks:
    """A table's rows in padded blocks of one shape, so that one compiled program serves them all.

    A small table is kept on the devices, and a large one is read again on every pass.

    Args:
        parts: The rows. It must give the same ones each time that it is iterated.
        n_rows, n_columns: The size of the whole design matrix.
        size: The length of a block, if the parts must not be cut.
    """

    def __init__(self, parts: Iterable[Rows], n_rows: int, n_columns: int, size: int = 0):
        longest = int(np.clip(_BLOCK_CELLS // n_columns // CHUNK * CHUNK, CHUNK, _BLOCK_ROWS))
        self._parts = parts
        self._size = size or min(longest, -(-padded_size(n_rows) // jax.device_count()))
        self.n_rows = np.array(float(n_rows))
        self._kept: list[Rows] | None = None
        if n_rows * n_columns <= _RESIDENT_CELLS:
            self._kept = list(itertools.starmap(resident, enumerate(self)))

    def __iter__(self) -> Iterator[Rows]:
        if self._kept is not None:
            return iter(self._kept)
        return (
            part.take(slice(start, start + self._size)).padded(self._size)
            for part in self._parts
            for start in range(0, len(part.y), self._size)
        )

    def __len__(self) -> int:
        return -(-int(self.n_rows) // self._size)

    def sample(self) -> "Blocks":
        """Returns one block of random rows, weighted to stand for the whole table."""
        rng, share = np.random.default_rng(0), 0.95 / len(self)
        parts = map(jax.device_get, self)
        taken = [part.take(rng.random(self._size) < share * (part.weight != 0)) for part in parts]
        rows = jax.tree.map(lambda *pieces: np.concatenate(pieces)[: self._size], *taken)
        sample = copy.copy(self)
        sample._kept = [rows._replace(weight=rows.weight / share).padded(self._size)]
        sample.n_rows = np.array(float(len(rows.y)))
        return sample

    def total(self, function: Any, *arguments: Any) -> Any:
        """Sums the compiled `function(*arguments, block)` over the blocks, in one pass."""
        results = concurrently(function, ((*arguments, block) for block in self))
        return functools.reduce(functools.partial(jax.tree.map, np.add), results)


class Streaming(Variational):
    """The search of `Variational` over `Blocks`, with its loop in Python so that rows can stream.

    Attributes:
        on_pass: It is called with the squared natural-gradient norm after each pass.
    """

    on_pass: Callable[[float], Any] = float

    def fit(self, model: Family, prior: Gaussian, rows: Blocks, start: Gaussian | None) -> Fit:
        zero = np.zeros_like(prior.precision)
        start = start or self._start(model, prior, rows)
        q, covariance = start, np.linalg.inv(start.precision)
        none, never = np.zeros(()), np.zeros((), int)
        search = Search(q, FreeEnergy(none, q.mean, zero, zero), none, none, never, none, never)
        while search.n_passes == 0 or self.unfinished(search):
            data = rows.total(block_moments, model, q.mean, covariance)
            following = _advance(model, prior, search, q, covariance, data)
            search, q, covariance = jax.device_get(following)
            self.on_pass(float(search.norm))
        return self.finish(search)

    def _start(self, model: Family, prior: Gaussian, rows: Blocks) -> Gaussian:
        """Returns the first Gaussian. A long table starts from a rough fit to a sample.

        That saves about half of its passes. The rough fit is dropped if its loss on the whole table
        is no lower than the sample's estimate for the default start.
        """
        mean, zero = np.asarray(_initial_mean(model, next(iter(rows)))), 0 * prior.precision
        long = len(rows) >= _LONG * jax.device_count()
        if model.log_concave and long and rows.n_rows / len(rows) >= _TALL * mean.size:
            sample, quick = rows.sample(), Streaming(tolerance=1.0, max_passes=30)
            rough = quick.fit(model, prior, sample, None).posterior.mean
            data = rows.total(block_moments, model, rough, zero)
            if data.value < sample.total(block_moments, model, mean, zero).value:
                return narrow_start(model, prior, rough, data.hessian)
        data = rows.total(block_moments, model, mean, zero)
        return narrow_start(model, prior, mean, data.hessian)


@compiled(0)
def _initial_mean(model: Family, rows: Rows) -> Vector:
    return model.initial_mean(rows)


@compiled(0)
def _advance(
    model: Family, prior: Gaussian, search: Search, q: Gaussian, covariance: Matrix, data: Moments
) -> tuple[Search, Gaussian, Matrix]:
    """Takes in the sums from a pass at q, and proposes the Gaussian for the next pass."""
    energy = energy_of(prior, q, covariance, model.with_penalty(data, q.mean, covariance))
    begun, continued = begin(q, energy), accept_or_reject(search, q, energy)
    search = either(search.n_passes == 0, lambda: begun, lambda: continued)
    q = propose(search)
    return search, q, q.covariance
