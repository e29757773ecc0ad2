"""A head at its mode: learning it, unlearning rows from it, and polishing it on those that stay."""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float
from scipy.linalg import solve_triangular

from avu.core.arrays import Design, Positions, Vector, selected
from avu.core.errors import ConvergenceError
from avu.core.rows import Rows
from avu.mode.correction import ThirdOrderTraces, cubic_correction, remainder_of
from avu.mode.curvature import Change, Symmetric, downdated, pair_variances
from avu.mode.descent import Objective, Reached
from avu.mode.heads import Coefficients, Head, PerPair, Predictors
from avu.mode.penalty import Penalty
from avu.mode.proof import FIT_AIM, Proof
from avu.statistics.estimate import AccumulatedError, Movement
from avu.unlearners.remainder import Remainder, lost_to_rounding

METHODS = ("cubic", "newton", "influence", "none")
# The inverse Hessian of a logistic head then takes 800 MB.
MAX_PARAMETERS = 10_000
# All chosen by hand. The exact Hessian is taken within `_NEAR` nats of the mode. A row whose
# curvature is below `_FLAT` adds nothing to the trace that a request could use. A polish renews
# the Hessian past `_STALE`, which is a proof's slack, or if `_SLOW` passes were not enough.
_NEAR, _FLAT, _STALE, _SLOW = 1e-12, 1e-5, 0.5, 12
# Where rounding stalls a fit that needs no proof, this many nats are accepted.
_USABLE = 1e-8
# A fit's Hessian is taken again at its last point, if that takes at most so many products.
_CHEAP = 10**9
# Up to so many parameters, a Cholesky factor costs a request little.
_QUICK_FACTOR = 256
# The share of a coefficient's precision that one row gives it, and a loss of precision that marks
# an outlier.
_ONE_ROW, _OUTLYING = 0.15, 30.0


@dataclass(frozen=True)
class Mode:
    """The point W and its statistic."""

    head: Head
    penalty: Penalty
    n_rows: float
    w: Coefficients
    inverse: Symmetric
    skew: ThirdOrderTraces
    proof: Proof | None
    accumulated: AccumulatedError

    kind = "mode"

    @property
    def mean(self) -> Float[np.ndarray, " d"]:
        """In the user's parameters, with a block for each class."""
        return (self.head.outputs @ self.w).ravel()

    @property
    def covariance(self) -> Float[np.ndarray, "d d"]:
        """Laplace's. It is singular if a softmax's intercepts are held to a sum of zero."""
        outputs, (r, c) = self.head.outputs, self.w.shape
        left = np.tensordot(outputs, self.inverse.dense().reshape(r, c, r, c), 1)
        full = outputs @ left
        full[:, range(c), :, range(c)] += np.multiply.outer(
            self._shift_variances, np.eye(len(outputs)) - outputs @ outputs.T
        )
        return full.reshape(self.mean.size, -1)

    @property
    def root(self) -> Float[np.ndarray, "d d"]:
        """A matrix R such that R R' is the covariance."""
        outputs, (r, c) = self.head.outputs, self.w.shape
        factor = np.linalg.cholesky(self.inverse.dense()).reshape(r, c, -1)
        contrasts = np.tensordot(outputs, factor, 1).reshape(self.mean.size, -1)
        if len(outputs) == r:
            return contrasts
        shift = np.diag((self._shift_variances / len(outputs)) ** 0.5)
        return np.hstack([contrasts, np.tile(shift, (len(outputs), 1))])

    @property
    def _shift_variances(self) -> Float[np.ndarray, " c"]:
        """No row sees a shift of all the logits. It has its prior, or without one it stays at 0."""
        return 1 / np.where(self.penalty > 0, self.penalty, np.inf)

    def kl_bound(self, noise: float | None) -> float:
        return self.proof.kl(self.w, self.penalty, noise) if self.proof and noise else math.inf

    def select(self, sources: Positions, penalty: Penalty) -> "Mode":
        """For these columns. No row reads those that go, or a new one, whose source is -1."""
        w, trace = (selected(part, sources, 1) for part in (self.w, self.skew.trace))
        new = replace(self, w=w, penalty=penalty, inverse=self.inverse.select(sources, penalty))
        skew = ThirdOrderTraces(trace, self.skew.sizes)
        return replace(new, skew=skew, proof=self.proof and self.proof.narrowed())


def learn(objective: Objective, proved: bool) -> Mode:
    """W* = argmin F, with its inverse Hessian. The objective must have no tilt if `proved`."""
    start = np.zeros((objective.head.pairs.shape[1], len(objective.penalty)))
    return _converged(objective, start, proved)[0]


def polish(mode: Mode, objective: Objective, tolerance: float) -> tuple[Mode, int, bool]:
    """Descend on the retained rows, with the stored Hessian, until the error is within `tolerance`.

    Also gives the number of passes, and whether the Hessian had to be renewed.
    """
    # The error is measured with the stored Hessian, which may be somewhat off.
    aim = max(tolerance / 2, FIT_AIM)
    reached = objective.descend(mode.w, mode.inverse, aim, _SLOW, trusting=True)
    new, error = _arrived(mode, reached), reached.error
    if error * reached.rate < aim < error:
        new, error = _one_further(new, reached), error * reached.rate
    if error <= aim and not (new.proof and _stale(new.proof)):
        return new, reached.n_passes, False
    # Far out, the rows give an intercept no curvature, so a wild point is worse than a fresh start.
    starts = np.zeros_like(reached.w), reached.w
    start = min(starts, key=lambda w: objective.at(w)[0])
    new, n_passes = _converged(objective, start, bool(mode.proof))
    return new, reached.n_passes + len(starts) + n_passes, True


def moved_to(mode: Mode, objective: Objective, w: Coefficients) -> Mode:
    """At another method's point, with the statistic and the proof taken afresh from the rows."""
    new = _measured(objective, w, bool(mode.proof))
    return _arrived(new, objective.descend(w, new.inverse, math.inf))


def _converged(objective: Objective, w: Coefficients, proved: bool) -> tuple[Mode, int]:
    remedy, near = "rescale the columns, or use a smaller prior_scale", Reached(w, w, 0, 0, 0)
    try:
        # A quadratic's Hessian is the same everywhere.
        near = near if objective.head.quadratic else objective.minimum(w, _NEAR)
        mode = _measured(objective, near.w, proved)
    except np.linalg.LinAlgError as error:
        raise ConvergenceError(f"the fit's Hessian is singular in float64; {remedy}") from error
    end = objective.descend(near.w, mode.inverse, FIT_AIM, _SLOW)
    if end.moved and not objective.head.quadratic and mode.n_rows * w.size**2 <= _CHEAP:
        # Erasing an outlier magnifies the least difference between the two points.
        mode, n_passes = _measured(objective, end.w, proved), end.n_passes
        end = objective.descend(end.w, mode.inverse, FIT_AIM, _SLOW)
        end = end._replace(n_passes=end.n_passes + n_passes)
    rounding = mode.proof.rounding(end.w) ** 2 / 2 if mode.proof else _USABLE
    if not end.error <= max(FIT_AIM, rounding):
        raise ConvergenceError(f"the fit did not converge; {remedy}")
    return _arrived(mode, end), near.n_passes + end.n_passes


def _measured(objective: Objective, w: Coefficients, proved: bool) -> Mode:
    """Everything at w but its gradient."""
    head, exact = objective.head, objective.hessian(w)
    inverse = exact.inverse()
    proof = Proof.measured(objective, w, exact, inverse) if proved else None
    del exact
    variances = pair_variances(head, inverse)

    def skew_of(rows: Rows) -> ThirdOrderTraces:
        t = head.predictors(w, rows)
        return ThirdOrderTraces.of(head, t, variances(rows, _bends(head, t)), rows)

    skew = functools.reduce(ThirdOrderTraces.plus, map(skew_of, objective.parts))
    n_rows = float(sum(rows.n_rows for rows in objective.parts))
    return Mode(
        head, objective.penalty, n_rows, w, inverse, skew, proof, AccumulatedError.of_fit(math.inf)
    )


def _arrived(mode: Mode, end: Reached) -> Mode:
    proof = mode.proof and mode.proof.stepped(end.w, end.w - mode.w, end.moved, 0.0)
    proof = proof and proof.knowing(end.gradient, end.error, end.w)
    return replace(mode, w=end.w, proof=proof, accumulated=_left(mode, end, end.error))


def _one_further(mode: Mode, end: Reached) -> Mode:
    """A last step needs no pass of its own, since the proof covers any step."""
    assert end.ahead is not None
    (dual, step), proof = end.ahead, mode.proof
    if proof:
        left = dual + end.gradient
        leftover = _length(left, mode.inverse.times(left))
        # What the proof still has to bound is the measured gradient's own rounding.
        known = proof.knowing(0 * step, 0.0, mode.w)
        proof = known.stepped(mode.w + step, step, _length(dual, step), leftover)
    return replace(
        mode, w=mode.w + step, proof=proof, accumulated=_left(mode, end, end.error * end.rate)
    )


def _left(mode: Mode, end: Reached, error: float) -> AccumulatedError:
    """After a descent. A Hessian that was not renewed stays as stale and as noisy as it was."""
    old, new = mode.accumulated, AccumulatedError.of_fit(abs(error) / 2)
    shift, levels = old.shift + end.moved, old.levels * np.array([0, 1])
    return old._replace(steps=new.steps, shift=shift, gradient=0.0, noise=0.0, levels=levels)


def _stale(proof: Proof) -> bool:
    return proof.slack > _STALE or math.isinf(proof.distance)


def _bends(head: Head, t: Predictors) -> Bool[np.ndarray, "n j"]:
    return (head.curvatures(t) > _FLAT) & (not head.quadratic)


def unlearn(mode: Mode, rows: Rows, method: str = "cubic") -> tuple[Mode, Remainder]:
    """Erases rows from a head, without seeing those that stay.

    The point moves to W + S (g + u). Here S is the inverse Hessian once the rows have left it, g is
    their gradient, and u is the method's correction, which is 0 for a Newton step.

    Args:
        mode: The head before the request.
        rows: The rows to erase. Rows of negative weight are added.
        method: One of `METHODS`. For ridge regression "cubic" is the Newton step, which is exact.

    Returns:
        The head after the request, with its statistic, its proof and its accumulated estimate.
        Beside it is what the request did that the series cannot follow.
    """
    head, t = mode.head, mode.head.predictors(mode.w, rows)
    x, variances = np.asarray(rows.x), _variances(mode, rows.x) * _bends(head, t)
    new, downdate = _downdated(mode, rows, t, variances)
    pull = np.asarray(head.loss(t, rows)[1].T @ x)
    newton, cubic = new.inverse.times(pull), np.zeros_like(pull)
    if not head.quadratic:
        cubic = cubic_correction(head, new.skew, pull, newton, new.penalty)
        size = _length(cubic, new.inverse.times(cubic))
        # A series whose second term nears its first says nothing, so it is cut to half of that.
        cubic = cubic / max(2 * size / (_length(pull, newton) or 1.0), 1.0)
    own = {"cubic": cubic, "newton": 0 * pull, "none": -pull}.get(method)
    if own is None:  # the old S times g
        change = x @ mode.inverse.times(pull).T @ head.pairs.T
        own = -(np.asarray(rows.weight)[:, None] * head.curvatures(t) * change @ head.pairs).T @ x
    scaled, gap = new.inverse.times(np.stack([own, own - cubic]))
    step, w = newton + scaled, mode.w + newton + scaled
    length, apart = _length(pull + own, step), _length(own - cubic, gap) / 2**0.5
    proof = new.proof and new.proof.stepped(w, step, length, _length(own, scaled))

    remainder = _remainder(new, x, pull, newton)
    lost = _lost(mode, rows, t, downdate.losses.max(initial=1.0), remainder.length)
    # What the rows would have overdrawn shows how far off the stored Hessian is.
    further = lost + apart + max(downdate.excess, 0.0) * remainder.length
    remainder = remainder._replace(
        missing=lost, expected=remainder.expected + further, staleness=remainder.staleness + lost
    )
    whitened = _direction(new.inverse, step) * length
    dof = w.size if head.quadratic else new.skew.sizes[1].sum()
    movement = Movement.of(whitened, downdate.losses, dof, mode.n_rows, new.n_rows)
    accumulated = mode.accumulated.after(remainder.size + further, remainder, movement)
    return replace(new, w=w, proof=proof, accumulated=accumulated), remainder


def _direction(inverse: Symmetric, step: Coefficients) -> Vector:
    """The step's whitened direction. A wide head is whitened only column by column."""
    whitened = (step / np.abs(inverse.diagonal()) ** 0.5).ravel()
    if step.size <= _QUICK_FACTOR:
        whitened = solve_triangular(np.linalg.cholesky(inverse.dense()), step.ravel(), lower=True)
    return whitened / (np.linalg.norm(whitened) or 1.0)


def _remainder(new: Mode, x: Design, pull: Coefficients, newton: Coefficients) -> Remainder:
    """A coefficient that no row reads any more goes exactly to its prior, so it does not count."""
    read = ((1 - new.penalty * new.inverse.diagonal().min(0)) / _ONE_ROW).clip(0, 1)
    squared = (pull * newton).sum() - (new.penalty * (1 - read) * newton**2).sum()
    length = max(float(squared), 0.0) ** 0.5
    if new.head.quadratic:
        return Remainder(length=length)
    changes = x * read @ newton.T @ new.head.pairs.T
    return remainder_of(new.skew, length, changes, _variances(new, x * read), new.penalty)


def _lost(mode: Mode, rows: Rows, t: Predictors, worst: float, length: float) -> float:
    """The error from subtracting rows that held nearly all of the precision in some direction."""
    x, curvature = np.asarray(rows.x), mode.head.curvatures(t).max(1)
    # A row's leverage is a sum of terms that cancel where the columns are large or nearly alike.
    spreads = (np.abs(x) @ np.abs(mode.inverse.diagonal()).T ** 0.5).max(1)
    condition = worst * max((curvature * spreads**2).max(), 1.0)
    # The Hessian took the rows in at an earlier point, and an outlier's logit has moved far since.
    stale = max(worst - _OUTLYING, 0.0) * spreads.max() * mode.accumulated.shift
    return lost_to_rounding(condition, length) + 10 * stale * (not mode.head.quadratic)


def _variances(mode: Mode, x: Design) -> PerPair:
    return np.vecdot(mode.head.pairs @ mode.inverse.of_rows(x), mode.head.pairs).clip(0)


def _downdated(mode: Mode, rows: Rows, t: Predictors, variances: PerPair) -> tuple[Mode, Change]:
    """With a statistic that has lost the rows, whose predictors are t. The point has not moved."""
    head = mode.head
    inverse, change = downdated(mode.inverse, head, rows, head.curvatures(t), mode.penalty)
    skew = mode.skew.plus(ThirdOrderTraces.of(head, t, variances, rows), -1)
    proof = mode.proof and mode.proof.downdated(change, inverse, mode.penalty)
    if proof and (rows.weight < 0).any():  # new rows may reach further than any did
        proof = proof.voided()
    n_rows = mode.n_rows - float(rows.n_rows)
    return replace(mode, n_rows=n_rows, inverse=inverse, skew=skew, proof=proof), change


def _length(gradient: Coefficients, move: Coefficients) -> float:
    """sqrt(u' S u), from u and S u."""
    return abs(float((gradient * move).sum())) ** 0.5
