"""Column sums, kept as exact integers.

Subtracting a row from an exact sum leaves no rounding residue of it. It also gives the right
scale after a huge outlier has gone, and a variance of exactly zero for a constant column.
"""

import math
import operator
from dataclasses import dataclass

import numpy as np

from avu.values.affine import Scaling
from avu.values.precision import Array
from avu.values.rows import Rows

# Every float64 is a whole multiple of 2^-_FRACTION_BITS.
_FRACTION_BITS = 1130
_SIGNIFICANT_BITS = 36
_BLOCK = 2**14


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
        first, second = np.zeros((2, rows.x.shape[1] + 1), object)
        for start in range(0, len(rows.y), _BLOCK):
            block = rows.take(slice(start, start + _BLOCK))
            mantissa, exponent = np.frexp(canonical(np.column_stack([block.x, block.y])))
            lowest = exponent.min(0)
            whole = np.ldexp(mantissa, 53).astype(np.int64).astype(object) << (
                exponent - lowest
            ).astype(object)
            shift = (lowest + _FRACTION_BITS - 53).astype(object)
            first += whole.sum(0) << shift
            second += (whole * whole).sum(0) << 2 * shift
        return cls(tuple(first), tuple(second))

    def __sub__(self, other: "ColumnSums") -> "ColumnSums":
        first = map(operator.sub, self.first, other.first)
        second = map(operator.sub, self.second, other.second)
        return ColumnSums(tuple(first), tuple(second))

    def select(self, columns: Array) -> "ColumnSums":
        kept = [*np.flatnonzero(columns), -1]
        return ColumnSums(tuple(self.first[i] for i in kept), tuple(self.second[i] for i in kept))

    @property
    def n_rows(self) -> int:
        return self.first[0] >> _FRACTION_BITS

    def moments(self) -> Scaling:
        """Means and population standard deviations. A constant column has a scale of zero."""
        n, unit = self.n_rows, self.first[0]
        variances = [
            (n * square - total**2) / unit**2
            for total, square in zip(self.first, self.second, strict=True)
        ]
        return Scaling(
            np.array([total / unit for total in self.first]),
            np.array(list(map(math.sqrt, variances))),
        )
