"""Rows of data, in shapes that compiled code can share."""

from typing import NamedTuple

import numpy as np

from avu.values.precision import Array

CHUNK = 2048
# Stands for a missing cell that is kept. Unlike NaN it can be summed, compared and hashed.
ABSENT = 2.0**160


class Rows(NamedTuple):
    """A design matrix, whose first column is the intercept, with its targets.

    `weight` is how many times a row occurs. Padding and erased rows have weight zero.
    """

    x: Array
    y: Array
    offset: Array
    weight: Array

    @classmethod
    def of(cls, x: Array, y: Array, offset: Array | None = None) -> "Rows":
        n = len(x)
        offset = np.zeros(n) if offset is None else offset
        return cls(*(np.asarray(part, np.float64) for part in (x, y, offset, np.ones(n))))

    def take(self, index: Array) -> "Rows":
        return Rows(*(part[index] for part in self))

    def without(self, index: Array) -> "Rows":
        """The same shape with some rows masked, so that a refit reuses the compiled fit."""
        weight = np.array(self.weight)
        weight[index] = 0.0
        return self._replace(weight=weight)

    def padded(self, n_rows: int | None = None, n_columns: int | None = None) -> "Rows":
        """Add rows of weight zero and columns of zeros. Neither changes a result."""
        n, d = self.x.shape
        n_rows = n_rows or padded_size(n)
        x = np.zeros((n_rows, n_columns or d))
        x[:n, :d] = self.x
        rest = np.zeros((3, n_rows))
        rest[:, :n] = self[1:]
        return Rows(x, *rest)


def request_size(n: int) -> int:
    """Each size compiles the network afresh, so requests have fewer sizes than tables."""
    size = 4
    while size < n:
        size *= 8
    return size


def padded_size(n: int) -> int:
    """Round up to one of a few sizes, so that mixed sizes compile only a few times."""
    for size in (8, 64, 512, 1024):
        if n <= size:
            return size
    step = max(CHUNK, 1 << (n.bit_length() - 3))
    return -(-n // step) * step
