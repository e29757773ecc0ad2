"""L-BFGS in NumPy, preconditioned by a stored curvature. Each step makes one pass over the rows."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float

# Chosen by hand: the steps that it remembers.
_MEMORY = 20
Point: TypeAlias = Float[np.ndarray, "..."]
# A vector u with S u, so that lengths in P = S^-1 need no P.
_Both: TypeAlias = Float[np.ndarray, "2 ..."]


class Reached(NamedTuple):
    """Where a descent stopped. S is the inverse Hessian that it was given, and P = S^-1.

    Attributes:
        w, gradient: The point, and the gradient g that was measured there.
        error: g' S g / 2, which estimates the distance to the minimum in nats.
        moved: The distance from the start to w, in the norm of P.
        n_passes: How many times the objective was evaluated.
        ahead: The step v that would come next, as the pair P v and v.
        rate: The largest ratio of the error after a step to the error before it.
    """

    w: Point
    gradient: Point
    error: float
    moved: float
    n_passes: int
    ahead: _Both | None = None
    rate: float = 1.0


def descend(
    objective: Callable[[Point], tuple[float, Point]],
    solve: Callable[[Point], Point],
    w: Point,
    aim: float,
    max_passes: int,
    trusting: bool = False,
) -> Reached:
    """Minimises a function by L-BFGS, which starts from a given inverse Hessian S.

    Args:
        objective: Gives the value and the gradient g at a point, in one pass.
        solve: Gives S g.
        w: The start.
        aim: It stops once g' S g / 2 is below so many nats.
        max_passes: The most calls of `objective`, the first of which is at the start.
        trusting: Whether to stop one step short of the aim, once two steps have shown their rate.

    Returns:
        Where it stopped.

    References:
        Nocedal and Wright (2006), Numerical Optimization, section 7.2.
    """

    def measured(point: Point) -> tuple[float, _Both]:
        value, gradient = objective(point)
        return value, np.stack([gradient, solve(gradient)])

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


def _dot(first: _Both, second: _Both) -> np.float64:
    return (first[0] * second[1]).sum()


def _two_loops(history: deque[tuple[_Both, _Both]], slope: _Both) -> _Both:
    """Applies the L-BFGS inverse Hessian, from past steps and their changes of the gradient."""
    shares = []
    for step, change in reversed(history):
        shares.append(_dot(step, slope) / _dot(step, change))
        slope = slope - shares[-1] * change
    for (step, change), share in zip(history, reversed(shares), strict=True):
        slope = slope + (share - _dot(change, slope) / _dot(step, change)) * step
    return slope
