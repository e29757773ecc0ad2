"""Column sums, kept as exact integers.

Subtracting a row from an exact sum leaves no rounding residue of it. It also gives the right
scale after a huge outlier has gone, and a variance of exactly zero for a constant column.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from avu.values.affine import Scaling
from avu.values.precision import Array
from avu.values.rows import Rows

# Every float64 is a whole multiple of 2^-_FRACTION_BITS.
_FRACTION_BITS = 1130
_SIGNIFICANT_BITS = 36
# With these, a sum of products of two digits stays within the 53 bits of a float.
_DIGIT_BITS, _BLOCK = 20, 2**13


def canonical(values: Array) -> Array:
    """Round to about 11 digits, because CSV readers disagree on the last. Whole numbers stay."""
    mantissa, exponent = np.frexp(values)
    rounded = np.ldexp(np.rint(np.ldexp(mantissa, _SIGNIFICANT_BITS)), exponent - _SIGNIFICANT_BITS)
    return np.where(values == np.rint(values), values, rounded) + 0.0


@dataclass(frozen=True)
class ColumnSums:
    """Sums and sums of squares of each column of x and, last, of the target."""

    first: tuple[int, ...]
    second: tuple[int, ...]

    @classmethod
    def of(cls, rows: Rows) -> "ColumnSums":
        values = np.vstack([rows.x.T, rows.y])
        first, second = np.zeros((2, len(values)), object)
        for start in range(0, len(rows.y), _BLOCK):
            digits, exponents = _digits(canonical(values[:, start : start + _BLOCK]))
            places = np.array([1 << _DIGIT_BITS * k for k in range(digits.shape[1])][::-1], object)
            # A column that needs fewer digits than the others ends in zeros, which may be cut.
            up, down = (
                np.maximum(sign * (exponents + _FRACTION_BITS), 0).astype(object)
                for sign in (1, -1)
            )
            first += (_whole(digits.sum(2)) @ places) << up >> down
            second += (_whole(digits @ digits.mT) @ places @ places) << 2 * up >> 2 * down
        return cls(tuple(first), tuple(second))

    def __add__(self, other: "ColumnSums") -> "ColumnSums":
        return self._combined(operator.add, other)

    def __sub__(self, other: "ColumnSums") -> "ColumnSums":
        return self._combined(operator.sub, other)

    def _combined(self, operation: Callable[[int, int], int], other: "ColumnSums") -> "ColumnSums":
        first = map(operation, self.first, other.first)
        return ColumnSums(tuple(first), tuple(map(operation, self.second, other.second)))

    def select(self, columns: Array) -> "ColumnSums":
        kept = [*np.flatnonzero(columns), -1]
        return ColumnSums(tuple(self.first[i] for i in kept), tuple(self.second[i] for i in kept))

    @property
    def n_rows(self) -> int:
        return self.first[0] >> _FRACTION_BITS

    def moments(self) -> Scaling:
        """Means and population standard deviations. A constant column has a scale of zero."""
        n, unit = self.n_rows, self.first[0]
        squared_unit = unit**2
        variances = [
            (n * square - total**2) / squared_unit
            for total, square in zip(self.first, self.second, strict=True)
        ]
        return Scaling(
            np.array([total / unit for total in self.first]),
            np.array(list(map(math.sqrt, variances))),
        )


def _digits(values: Array) -> tuple[Array, Array]:
    """Each column as whole digits, shaped (column, digit, row), and its last digit's exponent."""
    exponents, digits = np.frexp(np.abs(values).max(1, keepdims=True))[1], list[Array]()
    while not digits or values.any():
        exponents = exponents - _DIGIT_BITS
        digits.append(np.rint(np.ldexp(values, -exponents)))
        values = values - np.ldexp(digits[-1], exponents)
    return np.stack(digits, 1), exponents[:, 0]


def _whole(values: Array) -> Array:
    return values.astype(np.int64).astype(object)
