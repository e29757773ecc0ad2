"""What a wide head keeps of its third derivative T: a few traces, of O(d) numbers in all.

T itself is too large to store. But the square of a move of a row's predictors is on average in
proportion to their variance under S, so these sums give T[v, v] on average for a step v.
"""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from avu.core.rows import Rows
from avu.models.heads import Head, PerPair, Predictors


class ThirdOrderTraces(NamedTuple):
    """Sums over the rows, for each pair j. v_ij is the variance of D_j.t_i under S.

    Attributes:
        trace: Of h v q (x) x, which is T[S].
        sizes: Of h, h v and (h v)^2.
    """

    trace: Float[np.ndarray, "j r c"]
    sizes: Float[np.ndarray, "3 j"]

    @classmethod
    def of(cls, head: Head, t: Predictors, variances: PerPair, rows: Rows) -> Self:
        """Sums them over rows whose predictors are t, given the variances v."""
        h, weight = head.curvatures(t), np.asarray(rows.weight)[:, None]
        mass, leverages = weight * h, weight * h * variances
        sizes = [mass, leverages, leverages * h * variances]
        trace = np.tensordot(leverages[:, :, None] * head.tilts(t), rows.x, (0, 0))
        return cls(trace, np.sum(sizes, 1))

    def plus(self, other: Self, sign: int = 1) -> Self:
        """Adds the sums of other rows, or with a `sign` of -1 takes them away."""
        return type(self)(*(own + sign * part for own, part in zip(self, other, strict=True)))
