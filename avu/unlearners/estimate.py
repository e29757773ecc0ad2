"""An upper estimate of the KL that has built up since the last full fit, without the retained rows.

It is calibrated on simulated tasks, by `benchmarks/calibrate.py`. It is an estimate, not a bound.
"""

import functools
import json
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy.linalg.lapack import dposv, dsygv

from avu.archive import SHIPPED
from avu.core.gaussian import inverse_factor
from avu.learners.variational import FIT_ERROR
from avu.runtime.compilation import numerics, tracing

if TYPE_CHECKING:
    from avu.unlearners.state import State

CALIBRATION = SHIPPED / "calibration.json"


class Calibration(NamedTuple):
    """`margin` scales the network's guess at its error. `coherence` is for chains of requests."""

    margin: float
    coherence: float

    def step_estimate(self, log_guess: Any) -> Any:
        """Errors have a heavier tail past about 0.03 nats, where the series stops converging."""
        guess = numerics().exp(numerics().minimum(log_guess, 50.0))
        return self.margin * guess * (1 + (guess / 0.03) ** 0.5)


@functools.cache
def shipped_calibration(model: str, rung: str) -> Calibration:
    """For a model without weights, only the rule for chains is read."""
    known = json.loads(CALIBRATION.read_text(encoding="utf-8"))
    return Calibration(**known.get(f"{model}-{rung}", known[f"logistic-{rung}"]))


class Drift(NamedTuple):
    """The error that has built up since the last full fit, for an estimate of the KL to a refit.

    Small KLs are squared distances, so the steps' errors e_k = sqrt(KL_k) at worst add up. An error
    also grows with the square of its step. So if all steps pointed one way, the whole would be
    (sum sqrt(e_k))^2. The estimate lies a calibrated part of the way between the two.
    """

    sum_of_errors: Any = 0.0
    sum_of_roots: Any = 0.0

    def after(self, step_kl: Any, growth: Any) -> "Drift":
        """One more step, which makes the old errors count `growth` times as much."""
        return Drift(
            growth * self.sum_of_errors + step_kl**0.5,
            growth**0.5 * self.sum_of_roots + step_kl**0.25,
        )

    def kl(self, coherence: float) -> Any:
        between = (1 - coherence) * self.sum_of_errors + coherence * self.sum_of_roots**2
        return FIT_ERROR + between**2


def kl_estimate(model: str, state: "State") -> Any:
    """For a state that a fit or a policy gave."""
    assert state.drift is not None
    kl = state.drift.kl(shipped_calibration(model, state.rung).coherence)
    return numerics().where(kl >= 0, kl, np.inf)  # NaN counts as infinite


def growth(old: "State", new: "State") -> Any:
    """An old error counts for more once there is less precision to hold it down.

    One large request shows that in its worst direction. A stream of small ones shows it in the
    log determinant, which then keeps falling faster than the loss of rows explains.
    """
    before, after, prior, xp = old.precision, new.precision, new.prior.precision, numerics()
    from_prior: Any
    if tracing():
        whitener = inverse_factor(after)
        losses = jnp.linalg.eigvalsh(whitener @ before @ whitener.T)
        from_prior = jnp.vdot(whitener @ prior, whitener)
    else:  # the checks in SciPy's usual wrappers would take longer than the work
        losses, _, failed = dsygv(before, after, jobz="N", lwork=66 * len(after))
        from_prior = np.nan if failed else dposv(after, prior)[1].trace()
    thinning, worst = old.n_rows / new.n_rows, xp.maximum(1.0, losses[-1])
    drain = xp.log(losses.clip(1e-30)).sum() - (len(after) - from_prior) * xp.log(thinning)
    return thinning * (1 + (worst - 1) ** 2 / worst) * xp.exp(xp.clip(drain, -0.05, 1.0))
