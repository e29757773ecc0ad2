"""Each class's own part of a head's gradient and Hessian, for weights that change with the rows.

Balanced class weights depend on the classes' counts. So erasing a row changes the weight of every
row that stays, and these sums give the effect of that without those rows.
"""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from avu.core.arrays import Vector
from avu.core.rows import Rows
from avu.models.head_hessian import Symmetric, hessian
from avu.models.heads import Coefficients, Head

# They then take 256 MB.
MAX_ENTRIES = 2**25


class ByClass(NamedTuple):
    """The gradient and the Hessian of the loss on each class's rows, without the class's weight.

    The Hessians are held as the `blocks` of a `Symmetric`.
    """

    gradients: Float[np.ndarray, "k r c"]
    hessians: Float[np.ndarray, "k block c c"]

    @classmethod
    def of(cls, head: Head, n_classes: int, w: Coefficients, parts: Iterable[Rows]) -> Self:
        """Sums them at the point w, in one pass. The rows of a part may not differ in sign."""
        r, c = w.shape
        sums = cls(np.zeros((n_classes, r, c)), np.zeros((n_classes, r * (r + 1) // 2, c, c)))
        for rows in parts:
            for label in np.unique(rows.y).astype(int):
                own = rows.take(rows.y == label)
                t = head.predictors(w, own)
                curvatures = np.abs(own.weight[:, None]) * head.curvatures(t)
                second = hessian(head, [own], lambda _, h=curvatures: h).blocks  # type: ignore[misc]
                sums.gradients[label] += head.gradient(t, own)
                sums.hessians[label] += np.sign(own.weight.sum()) * second
        return sums

    def less(self, other: Self) -> Self:
        """Takes away the sums of some of the rows."""
        return type(self)(self.gradients - other.gradients, self.hessians - other.hessians)

    def moved(self, step: Coefficients) -> Self:
        """Gives them after the point has moved, to first order."""
        changes = [Symmetric(blocks).times(step) for blocks in self.hessians]
        return self._replace(gradients=self.gradients + changes)

    def weighted(self, weights: Vector) -> tuple[Coefficients, Symmetric]:
        """Gives the gradient and the Hessian of all the rows, with a weight for each class."""
        gradient, blocks = (np.tensordot(weights, part, 1) for part in self)
        return gradient, Symmetric(blocks)
