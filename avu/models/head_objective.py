"""The objective that a linear head minimises on some rows, with its gradient and Hessian."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from avu.core.rows import Rows
from avu.models.head_hessian import Symmetric, hessian
from avu.models.heads import Coefficients, Head, Penalty, PerPair, with_intercept_floor

# Chosen by hand: how many terms a rough Hessian has, for each column and pair of classes.
_TERMS = 4


@dataclass(frozen=True)
class HeadObjective:
    """The regularised loss of a head, which is summed in passes over the rows.

    For the coefficients W, with a for a predictor and c for a column,

        F(W) = sum_i weight_i loss_i(W) + sum_ac (penalty_c W_ac^2 / 2 + tilt_ac W_ac).

    Attributes:
        head: The loss.
        penalty: The prior's precision for each column.
        parts: The rows, in parts that can be read many times.
        tilt: The coefficients of an extra linear term.
        on_pass: Is called after each evaluation by `at`, to show progress.
    """

    head: Head
    penalty: Penalty
    parts: Iterable[Rows]
    tilt: Coefficients | float = 0.0
    on_pass: Callable[[], object] = tuple

    def at(self, w: Coefficients) -> tuple[float, Coefficients]:
        """Gives F(w) and its gradient, in one pass over the rows."""
        gradient = self.penalty * w + self.tilt
        value = float((w * (gradient + self.tilt)).sum() / 2)
        for rows in self.parts:
            loss, slopes = self.head.loss(self.head.predictors(w, rows), rows)
            value, gradient = value + loss, gradient + slopes.T @ rows.x
        self.on_pass()
        return value, gradient

    def curvatures(self, w: Coefficients, rows: Rows) -> PerPair:
        """Gives each row's curvatures h_j at w, times its weight."""
        t = self.head.predictors(w, rows)
        return np.asarray(rows.weight[:, None] * self.head.curvatures(t))

    def error(self, w: Coefficients, mode: Coefficients) -> float:
        """Gives (w - mode)' H (w - mode) / 2, where H is the Hessian at the mode."""
        head, parts = self.head, self.parts
        each = (
            rows.weight @ head.curvature_along(head.predictors(mode, rows), rows.x @ (w - mode).T)
            for rows in parts
        )
        return float(sum(each) + (self.penalty * (w - mode) ** 2).sum()) / 2

    def hessian(self, w: Coefficients) -> Symmetric:
        """Gives the exact Hessian of F at w, in one pass over the rows."""
        return hessian(self.head, self.parts, functools.partial(self.curvatures, w), self.penalty)

    def rough_hessian(self, w: Coefficients) -> Symmetric:
        """Estimates the Hessian at w from a sample of its rank-one terms.

        Each term is kept with a probability in proportion to its trace, and is divided by that
        probability. The seed is fixed, and the intercepts get the penalty of
        `with_intercept_floor`.
        """

        def traces(rows: Rows) -> PerPair:
            return self.curvatures(w, rows) * np.vecdot(rows.x, rows.x)[:, None]

        rng, total = np.random.default_rng(0), sum(traces(rows).sum() for rows in self.parts)
        rate = _TERMS * max(w.shape[1], 256) * (len(self.head.pairs) + 1) / (total or 1.0)

        def drawn(rows: Rows) -> PerPair:
            chance = (rate * traces(rows)).clip(1e-300, 1)
            return (rng.random(chance.shape) < chance) * self.curvatures(w, rows) / chance

        # The draw can miss a rare class, whose intercept would then have no curvature at all.
        return hessian(self.head, self.parts, drawn, with_intercept_floor(self.penalty))
