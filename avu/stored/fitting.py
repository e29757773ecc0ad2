"""A full fit to a table."""

import numbers
from typing import Any, NamedTuple

import jax

from avu.certificates.certificate import Retraining
from avu.certificates.drift import FIT_ERROR, Drift
from avu.errors import InputError
from avu.learners.base import Fit
from avu.learners.nuts import CHAINS
from avu.learners.variational import Variational, cold_start
from avu.statistics.statistic import MAX_CUBIC_PARAMETERS, summarise
from avu.stored.draws import exact_draws, gaussian_like
from avu.stored.exchange import MAX_DRAWS, MIN_DRAWS, import_draws
from avu.stored.state import Frame, State
from avu.tables.limits import check_limit
from avu.values.compilation import compiled
from avu.values.gaussian import Gaussian
from avu.values.progress import progress_bar
from avu.values.rows import Rows
from avu.values.status import Status, require_ok

# A fit must reach FIT_ERROR, and goes on to this where rounding allows.
_AIM, _ROUGH = 1e-14, 1e-7
_PASSES_BETWEEN_REPORTS = (8, 8, 16, 16, 32, 64, 128, 256, 512, 1024)
_cold_start = compiled(0)(cold_start)


class Sampling(NamedTuple):
    """Draws of the exact posterior: `given` ones, or `per_chain` new ones, or none."""

    per_chain: int = 0
    seed: int = 0
    given: Any = None

    @classmethod
    def of(cls, learner: str, draws: Any, seed: int) -> "Sampling":
        if learner not in ("variational", "nuts"):
            raise InputError(f"unknown learner {learner!r}; choose variational or nuts")
        if not (isinstance(seed, numbers.Integral) and 0 <= int(seed) < 2**31):
            raise InputError(f"seed must be a whole number from 0 to 2^31, not {seed!r}")
        if draws is None:
            return cls(1000 if learner == "nuts" else 0, int(seed))
        if not isinstance(draws, numbers.Integral):
            return cls(0, int(seed), draws)
        if not MIN_DRAWS <= int(draws) <= MAX_DRAWS:
            raise InputError(f"draws must be from {MIN_DRAWS} to {MAX_DRAWS:,}, not {draws}")
        return cls(-(-int(draws) // CHAINS), int(seed))


def fit_state(frame: Frame, raw: Rows, sampling: Sampling, as_guide: bool = False) -> State:
    """A fit `as_guide` is not stored. It may be rough, and keeps third derivatives if it can."""
    per_chain, seed, given = sampling
    draws = None if given is None else import_draws(given, frame, frame.scaled(raw).padded())
    rung = _rung(frame, raw, as_guide)
    start = (
        None if draws is None or draws[..., 0].size < 10 * draws.shape[-1] else gaussian_like(draws)
    )
    model, learner, prior, rows, fit = retrain(frame, raw, start, _ROUGH if as_guide else _AIM)
    statistic = summarise(rung, model, learner.smoothing, prior, fit.posterior, rows)
    if draws is None and per_chain:
        draws = exact_draws(frame, rows, fit.posterior, per_chain, seed)
    return State(frame, jax.device_get(statistic), Drift(), draws)


def retrain(
    frame: Frame, raw: Rows, start: Gaussian | None = None, aim: float = _AIM
) -> Retraining:
    model, prior, rows = frame.model, frame.prior, frame.scaled(raw).padded()
    posterior = start or _cold_start(model, prior, rows)
    previous = float("inf")
    on_device = jax.device_put(rows)
    with progress_bar("fitting", unit=" passes") as bar:
        for passes in _PASSES_BETWEEN_REPORTS:
            fit: Fit = jax.device_get(
                Variational(aim, passes).fit(model, prior, on_device, posterior)
            )
            posterior, norm = fit.posterior, float(fit.squared_gradient_norm)
            bar.set_postfix(gradient=f"{norm:.0e}", refresh=False)
            bar.update(int(fit.n_passes))
            if fit.status != Status.NOT_CONVERGED or previous / 10 < norm < FIT_ERROR:
                break
            previous = norm
    if norm < FIT_ERROR:
        fit = fit._replace(status=Status.OK)
    require_ok(fit.status, "the fit")
    return Retraining(model, Variational(), prior, rows, fit)


def _rung(frame: Frame, raw: Rows, as_guide: bool) -> str:
    """Third derivatives that outnumber the table's own cells might determine its rows."""
    size = frame.prior.mean.size
    if frame.settings.statistic == "auto":
        compact = as_guide or frame.model.n_third_sums(raw.x.shape[1]) <= raw.x.size
        return "cubic" if compact and size <= MAX_CUBIC_PARAMETERS else "gaussian"
    if frame.settings.statistic == "cubic":
        check_limit(
            size,
            MAX_CUBIC_PARAMETERS,
            "parameters with the cubic statistic",
            "use the gaussian one",
        )
    return frame.settings.statistic
