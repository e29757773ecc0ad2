"""The baseline of Guo, Goldstein, Hannun and van der Maaten (2020). It reads the retained rows.

The fit minimises F(W) + b.W for a secret b ~ N(0, sigma^2 I). A removal is a Newton step with the
retained rows' own Hessian, and the gradients that the steps leave are charged to a budget. The
prior here does not shrink with the number of rows, so a row takes no share of it away.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from avu.core.rows import Rows
from avu.mode.curvature import hessian
from avu.mode.descent import Objective
from avu.mode.heads import Coefficients, Head

# The paper's Lipschitz constant for the logistic loss's second derivative.
_GAMMA = 1 / 4


def budget(sigma: float, epsilon: float, delta: float) -> float:
    """sigma epsilon / sqrt(2 log(1.5 / delta)): their Theorem 3."""
    return sigma * epsilon / math.sqrt(2 * math.log(1.5 / delta))


class CertifiedRemoval(NamedTuple):
    """`residual` bounds the gradient that the removals have left. `scale` is gamma |X| max |x|."""

    w: Coefficients
    scale: float
    residual: float = 0.0

    @classmethod
    def of(cls, objective: Objective, w: Coefficients) -> Self:
        """The paper has a bound for one predictor only, and its rows have a length of at most 1."""
        if objective.head.quadratic or len(w) > 1:
            return cls(w, 0.0 if objective.head.quadratic else math.inf)
        gram = hessian(Head(), objective.parts, lambda rows: np.asarray(rows.weight)[:, None] ** 2)
        longest = max(np.vecdot(rows.x, rows.x).max(initial=0) for rows in objective.parts)
        return cls(w, _GAMMA * math.sqrt(np.linalg.eigvalsh(gram.dense())[-1] * longest))

    def without(self, erased: Rows, retained: Objective) -> Self:
        """v = H^-1 g leaves a gradient of at most gamma |X| |v| |X v|: their Corollary 1."""
        head = retained.head
        pull = head.loss(head.predictors(self.w, erased), erased)[1].T @ erased.x
        exact = retained.hessian(self.w).dense()
        step = np.linalg.solve(exact, pull.ravel()).reshape(pull.shape)
        changes = sum(((rows.x @ step.T) ** 2)[rows.weight != 0].sum() for rows in retained.parts)
        residual = self.scale * float(np.linalg.norm(step) * changes**0.5) if step.any() else 0.0
        return self._replace(w=self.w + step, residual=self.residual + residual)
