"""A stored model's draws of the exact posterior: taking them, and unlearning them."""

import warnings
from typing import NamedTuple

import numpy as np

from avu.errors import AvuWarning
from avu.learners.nuts import sample_posterior
from avu.shipped import shipped_draw_map
from avu.statistics.expansion import Request
from avu.statistics.statistic import Statistic
from avu.stored.state import Frame, State
from avu.unlearners.draw_map import DrawMap
from avu.unlearners.importance import deletion_weights
from avu.values.gaussian import Gaussian
from avu.values.precision import Array
from avu.values.rows import Rows


class Moved(NamedTuple):
    """`draws` is None after a failure. `error` is in nats, beyond the Gaussian's own."""

    draws: Array | None
    error: float
    diagnostics: dict[str, float]


def exact_draws(frame: Frame, rows: Rows, guide: Gaussian, per_chain: int, seed: int) -> Array:
    chains = sample_posterior(frame.model, frame.prior, rows, guide, per_chain, seed)
    if chains.problem:
        remedy = "take more draws, or write a hierarchical model in its non-centred form"
        warnings.warn(f"{chains.problem}; {remedy}", AvuWarning, stacklevel=2)
    return chains.draws


def moments_of(draws: Array) -> tuple[Array, Array]:
    flat = draws.reshape(-1, draws.shape[-1])
    return flat.mean(0), np.atleast_2d(np.cov(flat, rowvar=False))


def gaussian_like(draws: Array) -> Gaussian:
    mean, covariance = moments_of(draws)
    return Gaussian(mean, np.linalg.inv(covariance))


def moved_draws(state: State, new: Statistic, request: Request, method: str) -> Moved:
    """Each method moves the draws as far as it can see: only `cubic` and `avu` know the skew."""
    assert state.draws is not None
    if method == "none":
        return Moved(state.draws, 0.0, {})
    model, flat = state.frame.model, state.draws.reshape(-1, state.draws.shape[-1])
    draw_map = shipped_draw_map(model.name) if method == "avu" else DrawMap(bends=method == "cubic")
    moved = np.asarray(draw_map.move(model, state.statistic, new, request, flat))
    return Moved(moved.reshape(state.draws.shape) if np.isfinite(moved).all() else None, 0.0, {})


def reweighted_draws(state: State, request: Request) -> Moved:
    """The optimal deletion rule. The draws are resampled, since weights would record the rows."""
    assert state.draws is not None
    frame, flat = state.frame, state.draws.reshape(-1, state.draws.shape[-1])
    weights = deletion_weights(frame.model, frame.prior, request, flat)
    plain = deletion_weights(frame.model, frame.prior, request._replace(prior=frame.prior), flat)
    shares = weights.ratios / len(flat)
    # Copies of one draw, from an earlier request, count once.
    merged = np.bincount(np.unique(flat[:, 0], return_inverse=True)[1], shares)
    units = request.rows.weight.sum() * np.log(frame.scaling.scale[-1])
    diagnostics = {
        "pareto_k": weights.pareto_k,
        "effective_draws": float(1 / (merged @ merged)),
        "log_predictive": float(-plain.log_mean - units),
    }
    if not weights.reliable:
        return Moved(None, np.inf, diagnostics)
    chosen = np.searchsorted(np.cumsum(shares), (np.arange(len(flat)) + 0.5) / len(flat))
    # The KL that the Monte Carlo error of a mean alone amounts to.
    error = flat.shape[1] / (2 * diagnostics["effective_draws"])
    return Moved(flat[chosen].reshape(state.draws.shape), error, diagnostics)
