"""A full fit to a table."""

import numbers
from collections.abc import Iterable
from typing import Any, NamedTuple

from avu.certificates.certificate import Retraining
from avu.certificates.drift import FIT_ERROR, Drift
from avu.errors import InputError
from avu.learners.base import Fit
from avu.learners.nuts import CHAINS
from avu.learners.streaming import Blocks, fit_blocks
from avu.learners.variational import Variational
from avu.stored.draws import exact_draws, gaussian_like
from avu.stored.exchange import MAX_DRAWS, MIN_DRAWS, import_draws
from avu.stored.state import Frame, State
from avu.stored.summarising import chosen_rank, summarise_blocks
from avu.tables.parts import each_part, whole
from avu.values.gaussian import Gaussian
from avu.values.progress import progress_bar
from avu.values.rows import Rows
from avu.values.status import require_ok

# A fit must reach FIT_ERROR, and goes on to this where rounding allows.
_AIM, _ROUGH = 1e-14, 1e-7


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


def fit_state(
    frame: Frame, raw: Iterable[Rows], sampling: Sampling, as_guide: bool = False
) -> State:
    """A fit `as_guide` is not stored. It may be rough, and keeps third derivatives if it can."""
    per_chain, seed, given = sampling
    rank, draws, start = chosen_rank(frame, as_guide), None, None
    if given is not None or per_chain:
        rows = frame.scaled(whole(raw)).padded()
    if given is not None:
        draws = import_draws(given, frame, rows)
        start = gaussian_like(draws) if draws[..., 0].size >= 10 * draws.shape[-1] else None
    blocks = _blocks(frame, raw)
    posterior = _converged(frame, blocks, start, _ROUGH if as_guide else _AIM).posterior
    if per_chain:
        draws = exact_draws(frame, rows, posterior, per_chain, seed)
    return State(frame, summarise_blocks(frame, rank, posterior, blocks), Drift(), draws)


def retrain(frame: Frame, raw: Rows) -> Retraining:
    fit = _converged(frame, _blocks(frame, [raw]), None, _AIM)
    return Retraining(frame.model, Variational(), frame.prior, frame.scaled(raw).padded(), fit)


def _blocks(frame: Frame, raw: Iterable[Rows]) -> Blocks:
    return Blocks(each_part(frame.scaled, raw), frame.sums.n_rows, frame.n_columns)


def _converged(frame: Frame, blocks: Blocks, start: Gaussian | None, aim: float) -> Fit:
    with progress_bar("fitting", unit=" passes") as bar:

        def on_pass(norm: float) -> None:
            bar.set_postfix(gradient=f"{norm:.0e}", refresh=False)
            bar.update()

        learner = Variational(aim)
        fit = fit_blocks(learner, frame.model, frame.prior, blocks, start, FIT_ERROR, on_pass)
    require_ok(fit.status, "the fit")
    return fit
