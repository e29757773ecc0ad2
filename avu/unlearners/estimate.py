"""An upper estimate of the KL that has built up since the last full fit, without the retained rows.

It is calibrated on simulated tasks, by `benchmarks/calibrate.py`. It is an estimate, not a bound.
"""

import functools
import json
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy.linalg.lapack import dposv, dpotrf, dsygv

from avu.archive import SHIPPED
from avu.core.arrays import Vector, tiny
from avu.core.gaussian import Gaussian, inverse_factor
from avu.learners.variational import FIT_ERROR
from avu.runtime.compilation import numerics, tracing

if TYPE_CHECKING:
    from avu.unlearners.state import State

CALIBRATION = SHIPPED / "calibration.json"
# The mean cosine between the steps of a stream that drains one class or region is about this.
# Stored estimates depend on it, and on the number of projections.
_MOST_COHERENCE, N_PROJECTIONS = 0.4, 8
# Both were chosen on 33 streams from six public tables. The network renews T at each step, so only
# a share of the net movement's error is left. Errors grow with a power of the drained precision.
_NET_SHARE, _DRAIN = 0.2, 0.7


@functools.cache
def margins() -> dict[str, float]:
    """For each model and rung that was calibrated, what the network's guess is multiplied by."""
    return json.loads(CALIBRATION.read_text(encoding="utf-8"))


def step_estimate(margin: float, log_guess: Any) -> Any:
    """Errors have a heavier tail past about 0.03 nats, where the series stops converging."""
    guess = numerics().exp(numerics().minimum(log_guess, 50.0))
    return margin * guess * (1 + (guess / 0.03) ** 0.5)


class Drift(NamedTuple):
    """The error that has built up since the last full fit.

    Small KLs are squared distances, so the steps' errors e_k = sqrt(KL_k) are what adds up. An
    error also grows with the square of the net movement. If all steps pointed one way the whole
    would be (sum sqrt(e_k))^2, and if they are unrelated it is only sum e_k. It is
    no less, since the errors of the covariance do not cancel where one region is drained.

    `heading` tells which: it sums a few random projections of each step, scaled to a length of at
    most 1, and `distance` sums those lengths. It starts as standard normal noise, so it holds under
    half a nat about any one request. A model from before it was kept has None.
    """

    sum_of_errors: Any = 0.0
    sum_of_roots: Any = 0.0
    distance: Any = 0.0
    heading: Vector | None = None

    @classmethod
    def of_fit(cls, posterior: Gaussian, kl: Any) -> "Drift":
        return cls(kl**0.5, kl**0.25, 0.0, _dither(posterior))

    def after(self, step_kl: Any, old: "State", new: "State") -> "Drift":
        """With one more request, which took the model from `old` to `new`."""
        drift = self
        if self.heading is None:  # its earlier steps count as aligned
            distance = self.sum_of_roots**2 / (self.sum_of_errors + tiny())
            heading = _dither(old.posterior) + distance * (_MOST_COHERENCE / N_PROJECTIONS) ** 0.5
            drift = self._replace(distance=distance, heading=heading)
        return drift.moved(step_kl, *_movement(old, new), new.n_rows)

    def moved(self, step_kl: Any, growth: Any, step: Vector, n_rows: Any) -> "Drift":
        """The same, given the whitened step, and how many times more the old errors now count."""
        xp, distance, heading = numerics(), self.distance, self.heading
        # A typical row's step has the length 1 here, and no request counts for more.
        length = xp.minimum(1.0, (n_rows * (step**2).mean()) ** 0.5)
        projected = step @ _projections(step.size, N_PROJECTIONS).copy()
        return Drift(
            growth * self.sum_of_errors + step_kl**0.5,
            growth**0.5 * self.sum_of_roots + step_kl**0.25,
            distance + length,
            heading + length * projected / (xp.linalg.norm(projected) + tiny()),
        )

    @property
    def kl(self) -> Any:
        xp, apart, aligned = numerics(), self.sum_of_errors, self.sum_of_roots**2
        error = (1 - _MOST_COHERENCE) * apart + _MOST_COHERENCE * aligned
        if self.heading is not None:
            # Below the noise's own size it says nothing, so a short chain's estimate ignores it.
            net = xp.maximum((self.heading**2).sum(), N_PROJECTIONS)
            coherence = net / (self.distance**2 + tiny())
            error = xp.minimum(error, apart + _NET_SHARE * coherence * aligned)
        return xp.where(error >= 0, FIT_ERROR + error**2, np.inf)  # NaN counts as infinite


@functools.cache
def _projections(size: int, count: int) -> np.ndarray:
    """Stored headings depend on them, and this generator is frozen. Traced code needs a copy."""
    return np.random.RandomState(0).standard_normal((size, count))


def _dither(posterior: Gaussian) -> Vector:
    """Normal noise (Box and Muller 1958) from a posterior's last bits, which a request destroys.

    So the same fit always gives the same estimates, and `learn` needs no key.
    """
    xp = numerics()
    values = xp.concatenate([posterior.mean, xp.log(xp.abs(posterior.precision.diagonal()))])
    mantissas = xp.frexp(values @ _projections(values.size, 2 * N_PROJECTIONS).copy())[0]
    radius, angle = (mantissas * 2.0 ** (xp.finfo(values.dtype).nmant - 11) % 1).reshape(2, -1)
    return xp.sqrt(-2 * xp.log1p(-radius)) * xp.cos(2 * np.pi * angle)


def _movement(old: "State", new: "State") -> tuple[Any, Vector]:
    """How many times more the old errors now count, and the whitened step.

    An error counts for more once there is less precision to hold it down. One large request shows
    that in its worst direction. A stream of small ones shows it in the log determinant, which then
    keeps falling faster than the loss of rows explains.
    """
    before, after, prior, xp = old.precision, new.precision, new.prior.precision, numerics()
    from_prior: Any
    if tracing():
        factor, whitener = jnp.linalg.cholesky(after), inverse_factor(after)
        losses = jnp.linalg.eigvalsh(whitener @ before @ whitener.T)
        from_prior = jnp.vdot(whitener @ prior, whitener)
    else:  # the checks in SciPy's usual wrappers would take longer than the work
        losses, _, failed = dsygv(before, after, jobz="N", lwork=66 * len(after))
        factor = dpotrf(after, lower=True)[0]
        from_prior = np.nan if failed else dposv(after, prior)[1].trace()
    thinning, worst = old.n_rows / new.n_rows, xp.maximum(1.0, losses[-1])
    drain = xp.log(losses.clip(1e-30)).sum() - (len(after) - from_prior) * xp.log(thinning)
    growth = thinning * (1 + (worst - 1) ** 2 / worst) * xp.exp(_DRAIN * xp.clip(drain, -0.05, 1.0))
    return growth, (new.mean - old.mean) @ factor
