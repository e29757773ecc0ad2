"""Closed-form unlearning for a wide linear head that is fitted at its mode.

A head is a ridge, Poisson, logistic or softmax regression on fixed features. Its state stores the
inverse Hessian, so erasing m rows from d parameters costs O(m d^2). The work is done in NumPy.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy

from avu.core import struct
from avu.core.arrays import Design, Vector
from avu.core.rows import Rows
from avu.learners.mode import penalty_of
from avu.models.head_hessian import Symmetric
from avu.models.heads import Coefficients, Penalty, Predictors
from avu.statistics.estimate import Movement, Remainder
from avu.statistics.inverse import Downdate, StoredInverse
from avu.statistics.state import State
from avu.statistics.traces import ThirdOrderTraces
from avu.unlearners.head_outliers import error_among_outliers
from avu.unlearners.head_series import cubic_correction, head_remainder
from avu.unlearners.remainder import lost_to_rounding
from avu.unlearners.unlearner import Info, Request, Unlearner

STEPS = ("cubic", "newton", "influence", "none")
# Up to so many parameters, a Cholesky factor costs a request little.
_QUICK_FACTOR = 256
# The share of a coefficient's precision that one row gives it, and a loss of precision that marks
# an outlier.
_ONE_ROW, _OUTLYING = 0.15, 30.0
# An error, as a distance, below which an outlier has left the Hessian as good as it was.
_LITTLE = 0.1
# Chosen by hand: a move of a logit that a series follows well, and the most steps to get there.
_SETTLED, _MOST_STEPS = 0.1, 15


class Reweighting(NamedTuple):
    """What a request adds to the objective by changing the weights of all the rows.

    Attributes:
        gradient, hessian: Those of the added term, at the state's point.
        ratios: Each class's new weight over its old one.
    """

    gradient: Coefficients
    hessian: Symmetric
    ratios: Vector


class _Change(NamedTuple):
    """A change of the objective, other than the request's own rows, that a step must answer."""

    gradient: Coefficients
    downdate: Downdate
    ratios: Vector | None
    before: StoredInverse


class _NewtonStep(NamedTuple):
    """The sums after a request, and the step S g. `followed` says that it was repeated."""

    new: State[StoredInverse]
    downdate: Downdate
    gradient: Coefficients
    step: Coefficients
    followed: bool


class HeadStep(Unlearner[Any]):
    """Moves the point to W + S (g + u), and updates the stored sums and the proved bound.

    S is the inverse Hessian without the erased rows, and g is their gradient less any that the
    state holds. The method chooses the correction u, which is 0 for a Newton step.

    Attributes:
        name: One of `STEPS`. For ridge regression "cubic" is the Newton step, which is exact.
        reweighting: Any change of the rows' weights. The request's rows have their new weights.
    """

    name: str = struct.field(pytree_node=False, default="cubic")  # type: ignore[misc]
    reweighting: Reweighting | None = None

    def unlearn(self, model: Any, state: State, request: Request) -> tuple[State, Info]:
        """Takes rows out of a head. Any rows of negative weight are added first.

        Raises:
            InputError: If the request's prior is not an `IndependentNormal`.
        """
        penalty = penalty_of(model, request.prior)
        rows, signs, error, remainder = request.rows, np.sign(request.rows.weight), 0.0, None
        try:
            with np.errstate(all="ignore"):
                state, change = self._changed(replace(state, prior=request.prior), penalty)
                # One change of the inverse either adds rows or takes them away.
                for sign in np.unique(signs[signs != 0]):
                    part = rows if (signs == sign).all() else rows.take(signs == sign)
                    state, remainder, own = _stepped(state, part, self.name, change)
                    error, change = error + own, None
        except (np.linalg.LinAlgError, ValueError):  # SciPy raises the second for a NaN
            error = np.inf
        # A state that came without an estimate has none now, and that is no failure.
        estimate = state.kl_estimate if state.accumulated else 0.0
        if not np.isfinite(error + state.mean.sum() + estimate + signs.sum()):
            return replace(state, accumulated=None), Info(None, True, False)
        finite = state.n_rows >= 0
        return state, Info(None, True, finite, state.kl_estimate, error**2, remainder=remainder)

    def _changed(
        self, state: State[StoredInverse], penalty: Penalty
    ) -> tuple[State, _Change | None]:
        """Puts any new prior and weights into the curvature. That voids a proof."""
        old, (gradient, added, ratios) = state.curvature, self.reweighting or (0.0, None, None)
        if added is None and np.array_equal(penalty, old.penalty):
            return state, None
        curvature, downdate = old.changed(penalty, added)
        gradient = gradient + (penalty - old.penalty) * old.head.coefficients(state.mean)
        state = replace(state, curvature=curvature, proof=state.proof and state.proof.voided())
        return state, _Change(gradient, downdate, ratios, old)


def _stepped(
    state: State[StoredInverse], rows: Rows, method: str, change: _Change | None
) -> tuple[State, Remainder, float]:
    """Returns the new state, what the series leaves out, and the error of this step alone."""
    old, head, x = state.curvature, state.curvature.head, np.asarray(rows.x)
    w = head.coefficients(state.mean)
    standing = np.zeros_like(w) if state.gradient is None else head.coefficients(state.gradient)
    standing, t = standing + (change.gradient if change else 0), head.predictors(w, rows)
    follows = method == "cubic" and not head.quadratic and bool((rows.weight < 0).any())
    new, downdate, gradient, newton, followed = _newton_step(
        state, rows, t, change, standing, follows
    )
    if change:
        downdate = change.downdate.then(downdate)
    inverse, cubic = new.curvature.inverse, np.zeros_like(gradient)
    among_outliers, dominated = error_among_outliers(state, new, rows, newton)
    # The traces are then mostly those of the outliers, whose logits a correction would fling about.
    if not (head.quadratic or dominated):
        traces = state.higher if followed else new.higher
        cubic = cubic_correction(head, traces, gradient, newton, old.penalty)
        size = length_of(cubic, inverse.times(cubic))
        # A series whose second term nears its first says nothing, so it is cut to half of that.
        cubic = cubic / max(2 * size / (length_of(gradient, newton) or 1.0), 1.0)
    own = {"cubic": cubic, "newton": 0 * gradient, "none": -gradient}.get(method)
    if own is None:  # the old S times g
        moves = x @ old.inverse.times(gradient).T
        own = -head.gradient_change(t, moves, rows)
    scaled, gap = inverse.times(np.stack([own, own - cubic]))
    step = newton + scaled
    length, apart = length_of(gradient + own, step), length_of(own - cubic, gap) / 2**0.5
    proof = new.proof and new.proof.stepped(w + step, step, length, length_of(own, scaled))

    remainder = _remainder(new, state if followed else new, x, gradient, newton, downdate)
    lost = _lost(state, rows, t, downdate.losses.max(initial=1.0), remainder.length)
    lost += among_outliers
    if change and change.ratios is not None and (past := state.accumulated):
        # Each class's own sums go stale and take noise as the Hessian does, and the traces keep
        # the old weights.
        drift = past.shift * (1 + past.shift * float(state.n_rows) ** 0.5) + 2 * past.noise_slope
        lost += np.abs(change.ratios - 1).max() * (drift + 3 * remainder.size)
    # What the rows would have overdrawn shows how far off the stored Hessian is.
    further = lost + apart + max(downdate.excess, 0.0) * remainder.length
    expected, staleness = remainder.expected + further, remainder.staleness + lost
    remainder = remainder._replace(missing=lost, expected=expected, staleness=staleness)
    whitened = _direction(inverse, step) * length
    dof = w.size if head.quadratic else new.higher.sizes[1].sum()
    movement = Movement.of(whitened, downdate.losses, dof, state.n_rows, new.n_rows)
    error = remainder.size + further
    if change:
        # A scaler gives a rare column a weak penalty, which changes much with each of its rows.
        moved = np.abs(old.penalty - change.before.penalty) / old.penalty.clip(1e-300)
        error += remainder.size * min(3 * moved.max(), 0.7)
    if state.gradient is not None:
        # A fit that stops early is mostly off in its scale, which moves all the logits one way.
        left = abs(float(np.vdot(state.gradient, old.solve(state.gradient)))) ** 0.5
        error += 3 * remainder.size * min(left / (length or 1.0), 1.0)
    accumulated = state.accumulated and state.accumulated.after(error, remainder, movement)
    if accumulated and lost > _LITTLE:  # the Hessian is then off too, and a polish must renew it
        accumulated = accumulated._replace(shift=accumulated.shift + min(lost, 1.0))
    mean = head.parameters(w + step)
    return replace(new, mean=mean, proof=proof, accumulated=accumulated), remainder, error


def _newton_step(
    state: State[StoredInverse],
    rows: Rows,
    t: Predictors,
    change: _Change | None,
    standing: Coefficients,
    follows: bool,
) -> _NewtonStep:
    """Takes a Newton step, with the series of any rows that join taken where they end up.

    Those rows are at hand, so their part of the step need not be cut off at the second order. That
    matters when they alone hold a coefficient, as the first rows of a category do.

    Args:
        state, rows, change: As for `_downdated`.
        t: The rows' predictors at the state's point.
        standing: The gradient that the objective has without the request's rows.
        follows: Whether to repeat the step until the rows' predictors settle. If they do not, the
            result is the first step.
    """
    head, x = state.curvature.head, np.asarray(rows.x)

    def about(at: Predictors) -> _NewtonStep:
        new, downdate = _downdated(state, rows, at, change)
        gradient = head.gradient(at, rows) - standing
        if at is not t:
            gradient += head.gradient_change(at, t - at, rows)
        return _NewtonStep(
            new, downdate, gradient, new.curvature.inverse.times(gradient), at is not t
        )

    at, found = t, (first := about(t))
    for _ in range(_MOST_STEPS * follows):
        moves = t + x @ found.step.T - at
        if not (furthest := np.abs(moves @ head.pairs.T).max()) > _SETTLED:
            return found
        # A curvature changes by up to a factor of e for each unit, so a longer move may overshoot.
        found = about(at := at + moves / max(furthest, 1.0))
    return first


def _downdated(
    state: State[StoredInverse], rows: Rows, t: Predictors, change: _Change | None
) -> tuple[State, Downdate]:
    """Removes rows from the stored sums, without moving the point.

    Their predictors are t. The traces took them in with the curvature and the weights from before
    any `change`, and an outlier's part is so large that it must leave exactly as it came.
    """
    old, head = state.curvature, state.curvature.head
    curvature, downdate = old.downdated(rows, head.curvatures(t))
    traced, weight = change.before if change else old, rows.weight
    if change and change.ratios is not None:
        weight = weight / change.ratios[rows.y.astype(int)]
    if joins := bool((weight < 0).any()):  # as a fit takes them in, under the S that includes them
        traced = curvature
    covariances = None if change else downdate.covariances
    known = None if covariances is None else covariances[int(joins)]
    variances = traced.pair_variances(rows.x, known) * head.has_third_derivative(t)
    erased = ThirdOrderTraces.of(head, t, variances, rows._replace(weight=weight))
    proof = state.proof and state.proof.downdated(downdate, curvature.inverse, old.penalty)
    if proof and joins:  # new rows may reach further than any did
        proof = proof.voided()
    traces = state.higher.plus(erased, -1)
    return state.after(rows, curvature=curvature, higher=traces, proof=proof), downdate


def _direction(inverse: Symmetric, step: Coefficients) -> Vector:
    """Returns the step's whitened direction. A wide head is whitened only by the diagonal."""
    whitened = (step / np.abs(inverse.diagonal()) ** 0.5).ravel()
    if step.size <= _QUICK_FACTOR:
        factor = np.linalg.cholesky(inverse.dense())
        whitened = scipy.linalg.solve_triangular(factor, step.ravel(), lower=True)
    return whitened / (np.linalg.norm(whitened) or 1.0)


def _remainder(
    new: State[StoredInverse],
    expanded: State[StoredInverse],
    x: Design,
    gradient: Coefficients,
    newton: Coefficients,
    downdate: Downdate,
) -> Remainder:
    """Sizes what the series leaves out of the step.

    A coefficient that no row depends on any more goes exactly to its prior, so it does not count.
    """
    curvature, head, penalty = new.curvature, new.curvature.head, new.curvature.penalty
    read = ((1 - penalty * expanded.curvature.inverse.diagonal().min(0)) / _ONE_ROW).clip(0, 1)
    squared = (gradient * newton).sum() - (penalty * (1 - read) * newton**2).sum()
    length = max(float(squared), 0.0) ** 0.5
    if head.quadratic:
        return Remainder(length=length)
    changes = x * read @ newton.T @ head.pairs.T
    sums = new.higher.magnitudes
    sparse = np.arange(len(penalty)) > 0 if sums is None else 2 * sums[0, 0] > sums[0].sum(0)
    through_sparse = (np.abs(head.pairs @ newton) * np.abs(x).max(0) * sparse * (read > 0.01)).max()
    from_rows = max(1 - (penalty * newton**2).sum() / ((gradient * newton).sum() or 1.0), 0.0)
    known = None if downdate.covariances is None or read.min() < 1 else downdate.covariances[1]
    variances = curvature.pair_variances(x * read, known)
    return head_remainder(
        head, new.higher, length, changes, variances, penalty, through_sparse, from_rows
    )


def _lost(
    old: State[StoredInverse], rows: Rows, t: Predictors, worst: float, length: float
) -> float:
    """Estimates the error from subtracting rows that held nearly all of a direction's precision."""
    head, shift = old.curvature.head, old.accumulated.shift if old.accumulated else 0
    # A row's leverage is a sum of terms that cancel where the columns are large or nearly alike.
    spreads = (np.abs(rows.x) @ np.abs(old.curvature.inverse.diagonal()).T ** 0.5).max(1)
    condition = worst * max((head.curvatures(t).max(1) * spreads**2).max(), 1.0)
    # The Hessian took the rows in at an earlier point, and an outlier's logit has moved far since.
    stale = max(worst - _OUTLYING, 0.0) * spreads.max() * shift
    return lost_to_rounding(condition, length) + 10 * stale * (not head.quadratic)


def length_of(gradient: Coefficients, move: Coefficients) -> float:
    """Returns sqrt(u' S u), given u and S u."""
    return abs(float((gradient * move).sum())) ** 0.5
