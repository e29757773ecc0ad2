"""A head at its mode: learning it, unlearning rows from it, and polishing it on those that stay."""

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from avu.core.arrays import Positions, selected
from avu.core.gaussian import Gaussian
from avu.core.rows import Rows
from avu.errors import ConvergenceError
from avu.learners.variational import FIT_ERROR
from avu.mode.correction import CLOSED_FORM, Erased, Skew, Terms, shipped_network, terms, weighed
from avu.mode.curvature import Symmetric, downdated, pair_variances
from avu.mode.descent import Objective, Reached
from avu.mode.heads import Coefficients, Head, Predictors
from avu.mode.proof import FIT_AIM, Proof
from avu.unlearners.estimate import Drift
from avu.unlearners.invariants import Parameters

METHODS = ("avu", "cubic", "newton", "influence", "none")
# The inverse Hessian of a logistic head then takes 800 MB.
MAX_PARAMETERS = 10_000
# All chosen by hand. The exact Hessian is taken within `_NEAR` nats of the mode. A row whose
# curvature is below `_FLAT` adds nothing to the trace that a request could use. A polish renews
# the Hessian past `_STALE`, which is a proof's slack, or if `_SLOW` passes were not enough.
_NEAR, _FLAT, _STALE, _SLOW = 1e-12, 1e-5, 0.5, 12
# Where rounding stalls a fit that needs no proof, this many nats are accepted.
_USABLE = 1e-8


@dataclass(frozen=True)
class Mode:
    """The point W and its statistic. `ridge` is the prior's precision."""

    head: Head
    ridge: float
    n_rows: float
    w: Coefficients
    inverse: Symmetric
    skew: Skew
    proof: Proof | None
    drift: Drift

    kind = "mode"

    @property
    def mean(self) -> Float[np.ndarray, " d"]:
        """In the user's parameters, with a block for each class."""
        return (self.head.outputs @ self.w).ravel()

    @property
    def covariance(self) -> Float[np.ndarray, "d d"]:
        """Laplace's. A shift of all the logits has the prior's."""
        outputs, (r, c) = self.head.outputs, self.w.shape
        left = np.tensordot(outputs, self.inverse.dense().reshape(r, c, r, c), 1)
        full = outputs @ left
        full[:, range(c), :, range(c)] += (np.eye(len(outputs)) - outputs @ outputs.T) / self.ridge
        return full.reshape(self.mean.size, -1)

    @property
    def posterior(self) -> Gaussian:
        return Gaussian(self.mean, np.linalg.inv(self.covariance))

    def kl_bound(self, noise: float | None) -> float:
        return self.proof.kl(self.w, self.ridge, noise) if self.proof and noise else math.inf

    def select(self, sources: Positions) -> "Mode":
        """For these columns. No row reads those that go, or a new one, whose source is -1."""
        w, trace, stretch = (selected(part, sources, 1) for part in (self.w, *self.skew[:2]))
        new = replace(self, w=w, inverse=self.inverse.select(sources, 1 / self.ridge))
        skew = Skew(trace, stretch, self.skew.sizes)
        return replace(new, skew=skew, proof=self.proof and self.proof.narrowed())


def learn(objective: Objective, n_columns: int, proved: bool) -> Mode:
    """W* = argmin F, with its inverse Hessian. The objective must have no tilt if `proved`."""
    return _converged(objective, np.zeros((objective.head.pairs.shape[1], n_columns)), proved)[0]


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
    new, n_passes = _converged(objective, reached.w, bool(mode.proof))
    return new, reached.n_passes + n_passes, True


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

    def skew_of(rows: Rows) -> Skew:
        t = head.predictors(w, rows)
        return Skew.of(head, t, variances(rows, _bends(head, t)), rows)

    skew = functools.reduce(Skew.plus, map(skew_of, objective.parts))
    n_rows = float(sum(rows.n_rows for rows in objective.parts))
    return Mode(head, objective.ridge, n_rows, w, inverse, skew, proof, Drift(math.inf))


def _arrived(mode: Mode, end: Reached) -> Mode:
    proof = mode.proof and mode.proof.stepped(end.w, end.w - mode.w, end.moved, 0.0)
    proof = proof and proof.knowing(end.gradient, end.error, end.w)
    return replace(mode, w=end.w, proof=proof, drift=_drift(end, end.error))


def _one_further(mode: Mode, end: Reached) -> Mode:
    """A last step needs no pass of its own, since the proof covers any step."""
    assert end.ahead is not None
    (dual, step), proof = end.ahead, mode.proof
    if proof:
        left = dual + end.gradient
        leftover = abs((left * mode.inverse.times(left)).sum()) ** 0.5
        # What the proof still has to bound is the measured gradient's own rounding.
        known = proof.knowing(0 * step, 0.0, mode.w)
        proof = known.stepped(mode.w + step, step, abs((dual * step).sum()) ** 0.5, leftover)
    return replace(mode, w=mode.w + step, proof=proof, drift=_drift(end, end.error * end.rate))


def _drift(end: Reached, error: float) -> Drift:
    return Drift.of_fit(Gaussian(end.w.ravel(), np.eye(1)), max(2 * error - FIT_ERROR, 0.0))


def _stale(proof: Proof) -> bool:
    return proof.slack > _STALE or math.isinf(proof.distance)


def _bends(head: Head, t: Predictors) -> Bool[np.ndarray, "n j"]:
    return (head.curvatures(t) > _FLAT) & (not head.quadratic)


class Downdate(NamedTuple):
    """A mode whose statistic has lost some rows, though its point has not yet moved."""

    mode: Mode
    erased: Erased
    pull: Coefficients
    step: Coefficients

    @classmethod
    def of(cls, mode: Mode, rows: Rows) -> "Downdate":
        head, t = mode.head, mode.head.predictors(mode.w, rows)
        slopes = head.loss(t, rows)[1]
        erased = Erased(head, mode.w, rows, t, slopes, mode.inverse.of_rows(rows.x))
        inverse, change = downdated(mode.inverse, head, rows, head.curvatures(t), mode.ridge)
        skew = mode.skew.plus(Skew.of(head, t, erased.variances * _bends(head, t), rows), -1)
        proof = mode.proof and mode.proof.downdated(change, inverse, mode.ridge)
        if proof and (rows.weight < 0).any():  # new rows may reach further than any did
            proof = proof.voided()
        n_rows, pull = mode.n_rows - float(rows.n_rows), np.asarray(slopes.T @ rows.x)
        new = replace(mode, n_rows=n_rows, inverse=inverse, skew=skew, proof=proof)
        return cls(new, erased, pull, inverse.times(pull))

    @property
    def terms(self) -> Terms:
        mode = self.mode
        return terms(mode.skew, self.erased, self.pull, self.step, mode.ridge, mode.n_rows)


def unlearn(mode: Mode, rows: Rows, method: str = "avu", network: Parameters | None = None) -> Mode:
    """W + S (g + u), with S downdated, g the rows' gradient, and u the method's correction.

    It never sees the retained rows. Rows of weight -1 are added. The estimate is the network's, and
    another method's adds its distance from the network's result.
    """
    new, erased, pull, newton = downdate = Downdate.of(mode, rows)
    learnt = closed = np.zeros_like(pull)
    guess = 0.0
    if not mode.head.quadratic:
        directions, features, scales = downdate.terms
        weights, log_guess = jax.device_get(weighed(network or shipped_network(), features, scales))
        both = np.tensordot([weights, np.broadcast_to(CLOSED_FORM, weights.shape)], directions, 2)
        # A series whose second term nears its first says nothing, so it is cut to half of that.
        sizes = (both * new.inverse.times(both)).sum((1, 2)) / ((pull * newton).sum() or 1.0)
        learnt, closed = (both.T / (2 * sizes.clip(0.25) ** 0.5)).T
        guess = math.exp(min(log_guess, 50.0))
    own = {"avu": learnt, "cubic": closed, "newton": 0 * pull, "none": -pull}.get(method)
    if own is None:  # the old S times g
        head, change = mode.head, rows.x @ mode.inverse.times(pull).T @ mode.head.pairs.T
        own = -(rows.weight[:, None] * head.curvatures(erased.t) * change @ head.pairs).T @ rows.x
    scaled, gap = new.inverse.times(np.stack([own, own - learnt]))
    step, w = newton + scaled, mode.w + newton + scaled
    length, leftover, apart = (
        abs(float((first * second).sum())) ** 0.5
        for first, second in ((pull + own, step), (own, scaled), (own - learnt, gap))
    )
    whitened = step.ravel() * length / (np.linalg.norm(step) or 1.0)
    error = (guess**0.5 + apart / 2**0.5) ** 2
    drift = mode.drift.moved(error, mode.n_rows / new.n_rows, whitened, new.n_rows)
    proof = new.proof and new.proof.stepped(w, step, length, leftover)
    return replace(new, w=w, proof=proof, drift=drift)
