"""Estimates of log p(D_e | D_r) as a ratio of normalisers, with their diagnostics.

For draws W of p(W | D) and an invertible f, let w = p(f(W), D_r) det f'(W) / p(W, D). Then
E w = p(D_r) / p(D), so log p(D_e | D_r) = -log E w. If f unlearns D_e, w is nearly constant.
Averaging the likelihood under those weights instead can be far too low with no warning from k.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

from avu.values.pareto import MAX_PARETO_K, smooth
from avu.values.precision import Array

# A fold passes with a Monte Carlo error below this, in nats.
MAX_ERROR = 0.03
# Above this k the weights have no variance. The stated error then runs low, so a third must do.
SAFE_K = 0.5
_BATCHES = 40


class Estimate(NamedTuple):
    log_predictive: float
    error: float
    pareto_k: float
    effective_draws: float
    reliable: bool
    method: str

    def within(self, error: float, pareto_k: float = np.inf) -> bool:
        """False if anything is NaN."""
        return self.reliable and self.error <= error and self.pareto_k <= pareto_k

    @property
    def passed(self) -> bool:
        bounded = self.method == "refit"
        return self.within(MAX_ERROR, np.inf if bounded else SAFE_K) or self.within(MAX_ERROR / 3)


def from_weights(method: str, log_weights: Array, in_chain_order: bool) -> Estimate:
    """Draws that are not in chain order must be far enough apart to count as independent."""
    weights = smooth(log_weights)
    error = weights.standard_error
    if in_chain_order:
        error = float(np.maximum(error, _batch_error(weights.ratios)))
    return Estimate(
        -weights.log_mean, error, weights.pareto_k, weights.effective_size, weights.reliable, method
    )


def from_bridge(full: Array, retained: Array, converged: bool) -> Estimate:
    """The optimal bridge (Bennett 1976; Meng and Wong 1996), given log w at draws of p(W | D)
    and at draws of p(W | D_r) mapped back. With equally many of each, c = log E w solves

        mean sigmoid(log w - c) over the first = mean sigmoid(c - log w) over the second.

    Its terms are bounded, so it needs no check on a tail. Its k is that of those terms.
    """
    both = np.concatenate([full, retained])
    if np.isnan(both).any() or not np.isfinite(both).any():
        return Estimate(np.nan, np.inf, np.nan, 0.0, False, "refit")
    finite = both[np.isfinite(both)]
    root = brentq(
        lambda c: expit(full - c).mean() - expit(c - retained).mean(),
        finite.min() - 50,
        finite.max() + 50,
    )
    sides = expit(full - root), expit(root - retained)
    error = float(np.hypot(*(_batch_error(side) / side.mean() for side in sides)))
    terms = smooth(-np.logaddexp(0, root - full))
    reliable = converged and terms.effective_size > 50 and not np.isnan(terms.pareto_k)
    return Estimate(-root, error, terms.pareto_k, terms.effective_size, bool(reliable), "refit")


def better(old: Estimate, new: Estimate) -> Estimate:
    def rank(estimate: Estimate) -> tuple[bool, bool, float]:
        error = np.nan_to_num(estimate.error, nan=np.inf)
        return not estimate.passed, not estimate.pareto_k <= MAX_PARETO_K, error

    return min(new, old, key=rank)


def _batch_error(values: Array) -> float:
    """The standard error of a mean along a Markov chain, by batch means."""
    means = values[: len(values) // _BATCHES * _BATCHES].reshape(_BATCHES, -1).mean(1)
    return float(means.std(ddof=1) / np.sqrt(_BATCHES))
