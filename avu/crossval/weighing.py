"""Estimates of log p(D_e | D_r), each by the cheapest method that is precise enough."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

from avu.core.arrays import Array
from avu.core.averages import MAX_PARETO_K, log_of_mean, smooth
from avu.core.gaussian import Gaussian
from avu.crossval import moves as proposals
from avu.crossval.folds import Deletions
from avu.crossval.moves import Move, find_own_effects
from avu.fitted.frame import Snapshot
from avu.learners.nuts import CHAINS, sample_posterior
from avu.learners.variational import Variational
from avu.models.model import log_joints
from avu.unlearners.state import Statistic
from avu.unlearners.unlearner import Unlearner

# Estimates of log p(D_e | D_r) as a ratio of normalisers, with their diagnostics.
#
# For draws W of p(W | D) and an invertible f, let w = p(f(W), D_r) det f'(W) / p(W, D). Then
# E w = p(D_r) / p(D), so log p(D_e | D_r) = -log E w. If f unlearns D_e, w is nearly constant.
# Averaging the likelihood under those weights instead can be far too low with no warning from k.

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


# At this Monte Carlo error, in nats, a deletion needs no more draws.
_ENOUGH = 0.005
_BLOCK, _MAX_BATCH = 256, 32


class Screening(NamedTuple):
    """What the unmoved draws say: plain PSIS, and the deleted rows' fit in the full posterior."""

    plain: Estimate
    mean_log_likelihood: float
    log_mean_likelihood: float


class Weigher:
    def __init__(self, state: Snapshot, deletions: Deletions):
        assert state.draws is not None
        self.model, self.statistic, self.deletions = state.frame.model, state.statistic, deletions
        self.draws = np.concatenate(state.draws)
        self._base = self._log_joints(None, self.draws)
        # Each block takes every so many draws, so that the first few are nearly independent.
        count = len(self.draws)
        self._order = np.argsort(np.arange(count) % -(-count // _BLOCK), kind="stable")
        self._batch = int(np.clip(2**22 // state.statistic.precision.size, 1, _MAX_BATCH))

    def batches(self, chosen: Array) -> Iterator[Array]:
        return (chosen[at : at + self._batch] for at in range(0, len(chosen), self._batch))

    def padded(self, chosen: Array) -> Array:
        return np.resize(chosen, self._batch)

    def unmoved(self, deletions: Deletions) -> Iterator[Screening]:
        for chosen in self.batches(np.arange(len(deletions))):
            changes = deletions.changes(self.padded(chosen))
            losses = proposals.deleted_losses(self.model, changes, self.draws, len(chosen))
            for loss in np.asarray(losses)[: len(chosen)]:
                likelihood = log_of_mean(-loss)
                yield Screening(from_weights("importance", loss, True), -loss.mean(), likelihood)

    def moved(self, method: str, chosen: Array, moves: Move) -> list[Estimate]:
        """Each round takes four times as many draws, for the deletions that still need them."""
        total, used, active = len(self.draws), 0, np.arange(len(chosen))
        log_weights, results = np.empty((len(chosen), total)), {}
        while len(active):
            slots, goal = self.padded(active), min(total, max(_BLOCK, 4 * used))
            weights = np.stack([self.deletions.weights(i) for i in chosen[slots]])
            batch = (
                weights,
                self.deletions.changes(chosen[slots]),
                Move(*(part[slots] for part in moves)),
            )
            fixed = jax.device_put(
                (self.statistic.lowered("gaussian"), self.deletions.terms, batch)
            )
            for start in range(used, goal, _BLOCK):
                block = np.resize(self._order[start : start + _BLOCK], _BLOCK)
                joints = proposals.moved_log_joints(
                    self.model, *fixed, self.draws[block], len(active)
                )
                log_weights[active[:, None], block] = (
                    np.asarray(joints)[: len(active)] - self._base[block]
                )
            used = goal
            for slot in active:
                seen = log_weights[slot] if used == total else log_weights[slot, self._order[:used]]
                results[int(slot)] = from_weights(method, seen, used == total)
            active = active[[used < total and _needs_more(results[int(slot)]) for slot in active]]
        return [results[slot] for slot in range(len(chosen))]

    def bent(self, i: int, new: Gaussian) -> Estimate:
        """By the map that also changes the skew, where T(D) holds it."""
        old, retained = self.statistic, self.deletions.retained(i)
        renewed = Statistic(old.rung).of(self.model, 1.0, old.prior, new, retained)
        change = self.deletions.changes(np.array([i])).take(0)
        moved, log_dets = proposals.bent_draws(self.model, old, renewed, change, self.draws)
        return from_weights("refined", self._log_joints(i, moved) + log_dets - self._base, True)

    def bridged(self, i: int, new: Gaussian, seed: int) -> Estimate:
        """By a refit."""
        old, retained, per_chain = (
            self.statistic,
            self.deletions.retained(i),
            len(self.draws) // CHAINS,
        )
        chains = sample_posterior(self.model, old.prior, retained, new, per_chain, seed)
        if chains.problem:  # longer chains, thinned to the same length
            chains = sample_posterior(self.model, old.prior, retained, new, 3 * per_chain, seed)
            chains = chains._replace(draws=chains.draws[:, ::3])
        matrix, shift, log_det, _ = jax.device_get(
            proposals.move_between(old.posterior, new, np.zeros(0, int))
        )
        fresh = np.concatenate(chains.draws)
        own, back = self.draws[: len(fresh)], np.linalg.solve(matrix.T, (fresh - shift).T).T
        sides = (
            self._log_joints(i, after) + log_det - self._log_joints(None, before)
            for before, after in ((own, own @ matrix + shift), (back, fresh))
        )
        return from_bridge(next(sides), next(sides), chains.problem is None)

    def _log_joints(self, i: int | None, draws: Array) -> Array:
        rows = self.deletions.terms if i is None else self.deletions.retained(i)
        return np.asarray(log_joints(self.model, self.statistic.prior, rows, draws))


def _needs_more(estimate: Estimate) -> bool:
    return not np.isnan(estimate.error) and not estimate.within(_ENOUGH, MAX_PARETO_K)


# Each deletion gets the cheapest method that is precise enough.
#
# importance   the optimal deletion rule on the draws as they are
# unlearned    the draws moved by the unlearner's update
# refined      the same after fitting a Gaussian to the retained rows, and bent if need be
# refit        new NUTS draws, bridged to the old ones

# Monte Carlo errors, in nats, at which a deletion needs no moving, and no refining.
_AS_IT_IS, _TOLERABLE = 0.002, 0.015
# Bending costs d^3 a draw, which in a wider model is as much as a refit.
_MAX_BENT_PARAMETERS = 48
_REFINER = Variational(1e-4, 200)


def estimate_all(
    weigher: Weigher, unlearner: Unlearner, seed: int | None, on_done: Callable[[int], Any]
) -> tuple[list[Screening], list[Estimate]]:
    """Without a `seed` for refits, there are none."""
    model, deletions, screenings, waiting = weigher.model, weigher.deletions, [], []
    for i, screening in enumerate(weigher.unmoved(deletions)):
        screenings.append(screening)
        if screening.plain.within(_AS_IT_IS, SAFE_K):
            on_done(1)
        else:
            waiting.append(i)
    estimates = [screening.plain for screening in screenings]
    own = find_own_effects(model, deletions, weigher.draws[0])
    for chosen in weigher.batches(np.array(waiting, int)):
        slots = weigher.padded(chosen)
        batch = deletions.changes(slots), own[slots], len(chosen)
        guesses, moves = jax.device_get(
            proposals.unlearned(model, unlearner, weigher.statistic, *batch)
        )
        for slot, estimate in enumerate(weigher.moved("unlearned", chosen, moves)):
            i, guess = chosen[slot], Gaussian(guesses.mean[slot], guesses.precision[slot])
            estimates[i] = (
                estimate if _good(estimate) else _rescue(weigher, i, own[i], estimate, guess, seed)
            )
            on_done(1)
    return screenings, estimates


def _rescue(
    weigher: Weigher, i: int, own: Array, estimate: Estimate, guess: Gaussian, seed: int | None
) -> Estimate:
    old, retained = weigher.statistic, weigher.deletions.retained(i)
    start = guess if estimate.reliable else old.posterior
    new = jax.device_get(_REFINER.fit(weigher.model, old.prior, retained, start).posterior)
    move = proposals.move_between(old.posterior, new, own)
    batch = proposals.Move(*(np.asarray(part)[None] for part in move))
    estimate = better(estimate, *weigher.moved("refined", np.array([i]), batch))
    if not _good(estimate) and len(new.mean) <= _MAX_BENT_PARAMETERS:
        estimate = better(estimate, weigher.bent(i, new))
    if estimate.passed or seed is None:
        return estimate
    return weigher.bridged(i, new, seed + 1 + int(i))


def _good(estimate: Estimate) -> bool:
    return estimate.passed and estimate.error <= _TOLERABLE
