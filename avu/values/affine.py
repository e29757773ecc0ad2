"""Changes of coordinates between two scalings of the same table."""

from typing import NamedTuple

import numpy as np

from avu.values.gaussian import Gaussian
from avu.values.precision import Array


class Scaling(NamedTuple):
    """The map v -> (v - centre) / scale, for each column of x and, last, for the target."""

    centre: Array
    scale: Array

    @classmethod
    def identity(cls, n_columns: int) -> "Scaling":
        return cls(np.zeros(n_columns + 1), np.ones(n_columns + 1))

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
        mean = np.linalg.solve(self.matrix, distribution.mean - self.shift)
        return Gaussian(mean, self.matrix.T @ distribution.precision @ self.matrix)
