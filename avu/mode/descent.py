"""Finding the mode by passes over the rows: for the fit, and to polish after a request."""

import functools
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float

from avu.core.rows import Rows
from avu.mode.curvature import Symmetric, hessian
from avu.mode.heads import Coefficients, Head, PerPair
from avu.mode.penalty import Penalty, with_firm_intercept

# All chosen by hand: the steps that L-BFGS remembers, the passes before a rough Hessian is taken
# again, how often that is tried, and how many terms for each column it has for a pair of classes.
_MEMORY, _PATIENCE, _ROUNDS, _TERMS = 20, 20, 30, 4
# A vector u with S u, so that lengths in P need no P.
_Both: TypeAlias = Float[np.ndarray, "2 r c"]


class Reached(NamedTuple):
    """A point with its measured gradient g, and the length in P of the way there from the start.

    `error` is g' S g / 2, in nats. `ahead` is the step that would come next, as u and S u, and
    `rate` the largest share of the error that a step has left.
    """

    w: Coefficients
    gradient: Coefficients
    error: float
    moved: float
    n_passes: int
    ahead: _Both | None = None
    rate: float = 1.0


@dataclass(frozen=True)
class Objective:
    """F(W) = the rows' summed loss + penalty . W^2 / 2 + tilt . W. Each pass reads `parts`."""

    head: Head
    penalty: Penalty
    parts: Iterable[Rows]
    tilt: Coefficients | float = 0.0
    on_pass: Callable[[], object] = tuple

    def at(self, w: Coefficients) -> tuple[float, Coefficients]:
        """The value and the gradient, in one pass."""
        gradient = self.penalty * w + self.tilt
        value = float((w * (gradient + self.tilt)).sum() / 2)
        for rows in self.parts:
            loss, slopes = self.head.loss(self.head.predictors(w, rows), rows)
            value, gradient = value + loss, gradient + slopes.T @ rows.x
        self.on_pass()
        return value, gradient

    def curvatures(self, w: Coefficients, rows: Rows) -> PerPair:
        return np.asarray(
            rows.weight[:, None] * self.head.curvatures(self.head.predictors(w, rows))
        )

    def error(self, w: Coefficients, mode: Coefficients) -> float:
        """Half the squared distance from w to the mode, in the Hessian there."""
        moves = self.head.pairs @ (w - mode)
        each = ((self.curvatures(mode, r) * (r.x @ moves.T) ** 2).sum() for r in self.parts)
        return float(sum(each) + (self.penalty * (w - mode) ** 2).sum()) / 2

    def hessian(self, w: Coefficients) -> Symmetric:
        return hessian(self.head, self.parts, functools.partial(self.curvatures, w), self.penalty)

    def rough_hessian(self, w: Coefficients) -> Symmetric:
        """An estimate from few terms, each drawn in proportion to its trace."""

        def traces(rows: Rows) -> PerPair:
            return self.curvatures(w, rows) * np.vecdot(rows.x, rows.x)[:, None]

        rng, total = np.random.default_rng(0), sum(traces(rows).sum() for rows in self.parts)
        rate = _TERMS * max(w.shape[1], 256) * (len(self.head.pairs) + 1) / (total or 1.0)

        def drawn(rows: Rows) -> PerPair:
            chance = (rate * traces(rows)).clip(1e-300, 1)
            return (rng.random(chance.shape) < chance) * self.curvatures(w, rows) / chance

        # The draw can miss a rare class, whose intercept would then have no curvature at all.
        return hessian(self.head, self.parts, drawn, with_firm_intercept(self.penalty))

    def descend(
        self,
        w: Coefficients,
        inverse: Symmetric,
        aim: float,
        max_passes: int = _PATIENCE,
        trusting: bool = False,
    ) -> Reached:
        """L-BFGS that starts from the given inverse Hessian (Nocedal and Wright 2006, 7.2).

        If `trusting`, it stops one step short of the aim, once two steps have shown their rate.
        """

        def measured(point: Coefficients) -> tuple[float, _Both]:
            value, gradient = self.at(point)
            return value, np.stack([gradient, inverse.times(gradient)])

        (value, slope), n_passes, length = measured(w), 1, 1.0
        way, history = np.zeros_like(slope), deque[tuple[_Both, _Both]](maxlen=_MEMORY)
        rates = list[float]()
        while (error := _dot(slope, slope) / 2) > aim and n_passes < max_passes:
            if trusting and len(rates) > 1 and error * max(rates) < aim:
                break
            step = -length * _two_loops(history, slope)
            (lower, turned), n_passes = measured(w + step[1]), n_passes + 1
            before, after = _dot(slope, step), _dot(turned, step)
            rates.append(_dot(turned, turned) / 2 / error)
            # Near the mode rounding swamps the fall in F, but not the slopes.
            if lower < value or abs(after) < -before / 2 and error < 1e-3:
                history.extend([(step, turned - slope)] * int(after > before))
                w, way, value, slope, length = w + step[1], way + step, lower, turned, 1.0
            else:
                length *= min(max(before / (before - after), 0.05), 0.5) if after > before else 0.05
        moved, ahead = abs(_dot(way, way)) ** 0.5, -_two_loops(history, slope)
        return Reached(w, slope[0], error, moved, n_passes, ahead, max(rates, default=1.0))

    def minimum(self, start: Coefficients, aim: float) -> Reached:
        """Descend with rough Hessians, which cost a small part of the exact one."""
        reached = Reached(start, start, np.inf, 0.0, 0)
        for turn in range(_ROUNDS):
            # Rough ones can miss a direction that few rows have, so the later rounds are Newton's.
            exact = self.head.quadratic or turn >= _ROUNDS // 5
            inverse = (self.hessian if exact else self.rough_hessian)(reached.w).inverse()
            more = self.descend(reached.w, inverse, aim)
            stalled = exact and more.error < 1e-6 and more.error > reached.error / 2
            reached = more._replace(n_passes=reached.n_passes + more.n_passes)
            if stalled or not reached.error > aim:
                break
        return reached


def _dot(first: _Both, second: _Both) -> np.float64:
    return (first[0] * second[1]).sum()


def _two_loops(history: deque[tuple[_Both, _Both]], slope: _Both) -> _Both:
    """Each entry is a step, and the change in the gradient that it made."""
    shares = []
    for step, change in reversed(history):
        shares.append(_dot(step, slope) / _dot(step, change))
        slope = slope - shares[-1] * change
    for (step, change), share in zip(history, reversed(shares), strict=True):
        slope = slope + (share - _dot(change, slope) / _dot(step, change)) * step
    return slope
