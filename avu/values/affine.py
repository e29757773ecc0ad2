"""Changes of coordinates between two scalings of the same table."""

from typing import NamedTuple

import numpy as np

from avu.values.gaussian import Gaussian
from avu.values.precision import Array
from avu.values.rows import Rows

# A change of scales is diagonal but for the intercepts' rows, which pays to use from here on.
_SPARSE_ABOVE = 128


class Scaling(NamedTuple):
    """The map v -> (v - centre) / scale, for each column of x and, last, for the target."""

    centre: Array
    scale: Array

    @classmethod
    def identity(cls, n_columns: int) -> "Scaling":
        return cls(np.zeros(n_columns + 1), np.ones(n_columns + 1))

    def apply(self, rows: Rows) -> Rows:
        centre, scale = self
        return rows._replace(
            x=(rows.x - centre[:-1]) / scale[:-1],
            y=(rows.y - centre[-1]) / scale[-1],
            offset=rows.offset / scale[-1],
        )

    def relative_to(self, other: "Scaling") -> "Scaling":
        """The scaling that takes values already scaled by `other` to values scaled by this."""
        return Scaling((self.centre - other.centre) / other.scale, self.scale / other.scale)

    def inverse(self) -> "Scaling":
        return Scaling(-self.centre / self.scale, 1 / self.scale)


class Affine(NamedTuple):
    """The map w -> matrix w + shift between parameter vectors."""

    matrix: Array
    shift: Array

    def pull_back(self, distribution: Gaussian) -> Gaussian:
        """The distribution of w, given the distribution of matrix w + shift."""
        offset = distribution.mean - self.shift
        mean = np.linalg.solve(self.matrix, offset) if offset.any() else offset
        return Gaussian(mean, self.pull_back_derivative(distribution.precision))

    def pull_back_derivative(self, derivative: Array) -> Array:
        """A derivative of any order with respect to w, given that for matrix w + shift."""
        matrix, shape = self.matrix, derivative.shape
        if len(matrix) > _SPARSE_ABOVE:
            from scipy.sparse import csr_array

            matrix = csr_array(matrix)
        for _ in shape:
            derivative = derivative.reshape(len(self.shift), -1).T @ matrix
        return derivative.reshape(shape)
