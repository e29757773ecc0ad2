"""An upper estimate of the KL that has built up since the last full fit, without the retained rows.

It is calibrated on simulated tasks. It is an estimate, not a bound.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dposv, dsygv

from avu.statistics.statistic import Statistic
from avu.values.status import Status, require_ok

# A fit is only this close to its own optimum.
FIT_ERROR = 1e-10


class Calibration(NamedTuple):
    """`margin` scales the network's guess at its error. `coherence` is for chains of requests."""

    margin: float
    coherence: float

    def step_estimate(self, log_guess: float) -> float:
        """Errors have a heavier tail once they are large, where the series stops converging."""
        guess = math.exp(min(log_guess, 50.0))
        return self.margin * guess * (1 + math.sqrt(guess / 0.03))


class Drift(NamedTuple):
    """Small KLs are squared distances, so the steps' errors e_k = sqrt(KL_k) at worst add up.

    An error also grows with the square of its step. So if all steps pointed one way, the whole
    would be (sum sqrt(e_k))^2. The estimate lies a calibrated part of the way between the two.
    """

    sum_of_errors: float = 0.0
    sum_of_roots: float = 0.0

    def after(self, step_kl: float, old: Statistic, new: Statistic) -> "Drift":
        error, growth = math.sqrt(step_kl), _growth(old, new)
        return Drift(
            growth * self.sum_of_errors + error,
            math.sqrt(growth) * self.sum_of_roots + math.sqrt(error),
        )

    def kl(self, coherence: float) -> float:
        aligned = self.sum_of_roots**2 - self.sum_of_errors
        return FIT_ERROR + (self.sum_of_errors + coherence * aligned) ** 2


def _growth(old: Statistic, new: Statistic) -> float:
    """An old error counts for more once there is less precision to hold it down.

    One large request shows that in its worst direction. A stream of small ones shows it in the
    log determinant, which then keeps falling faster than the loss of rows explains.
    """
    before, after = np.asarray(old.precision), np.asarray(new.precision)
    # The checks in SciPy's usual wrappers would take longer than the work.
    losses, _, failed = dsygv(before, after, jobz="N", lwork=66 * len(after))
    if failed:
        require_ok(Status.NOT_FINITE, "the update")
    thinning = float(old.n_rows / new.n_rows)
    from_data = len(after) - dposv(after, np.asarray(new.prior.precision))[1].trace()
    drain = np.log(losses.clip(1e-300)).sum() - from_data * math.log(thinning)
    worst = max(1.0, losses[-1])
    return float(thinning * (1 + (worst - 1) ** 2 / worst) * math.exp(np.clip(drain, -0.05, 1.0)))
