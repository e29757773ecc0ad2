"""What a wide linear head keeps of its third derivative T: a few traces, in place of the tensor.

T itself is too large to store. But the square of a move of a row's predictors is on average in
proportion to their variance under the inverse Hessian S, so these sums give T[v, v] on average for
a step v.
"""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from avu.core.arrays import Positions, selected
from avu.core.rows import Rows
from avu.models.heads import Head, PerPair, Predictors
from avu.statistics.magnitudes import Magnitudes, magnitudes_of, selected_magnitudes


class ThirdOrderTraces(NamedTuple):
    """Sums over a head's rows, for each pair of classes.

    For one row x and one pair, h is the curvature (`Head.curvatures`), q the gradient of log h in
    the predictors (`Head.log_curvature_slopes`), and v the variance of the pair's difference of
    logits under S.

    Attributes:
        trace: The sum of h v q (x) x, which is the pair's part of T[S].
        sizes: The sums of h, h v and (h v)^2.
        magnitudes: What shows gross outliers, whose derivatives no average describes. It is None
            where that is not known, and for a quadratic loss.
    """

    trace: Float[np.ndarray, "j r c"]
    sizes: Float[np.ndarray, "3 j"]
    magnitudes: Magnitudes | None = None

    @classmethod
    def of(cls, head: Head, t: Predictors, variances: PerPair, rows: Rows) -> Self:
        """Sums them over rows whose predictors are t, given the variances v."""
        h, weight = head.curvatures(t), np.asarray(rows.weight)[:, None]
        mass, leverages = weight * h, weight * h * variances
        sizes = [mass, leverages, leverages * h * variances]
        trace = np.tensordot(leverages[:, :, None] * head.log_curvature_slopes(t), rows.x, (0, 0))
        return cls(trace, np.sum(sizes, 1), None if head.quadratic else magnitudes_of(rows))

    def plus(self, other: Self, sign: int = 1) -> Self:
        """Adds the sums of other rows, or with a `sign` of -1 takes them away."""
        sums = self.magnitudes
        sums = None if sums is None else sums + sign * np.asarray(other.magnitudes)
        return type(self)(self.trace + sign * other.trace, self.sizes + sign * other.sizes, sums)

    def select(self, sources: Positions) -> Self:
        """Gives them for these columns. A new one, whose source is -1, is zero in every row."""
        sums = None if self.magnitudes is None else selected_magnitudes(self.magnitudes, sources)
        return self._replace(trace=selected(self.trace, sources, 1), magnitudes=sums)
