"""Estimates of log p(D_e | D_r) as a ratio of normalisers, each by the cheapest method that passes.

For draws W of p(W | D) and an invertible f, let w = p(f(W), D_r) det f'(W) / p(W, D). Then
E w = p(D_r) / p(D), so log p(D_e | D_r) = -log E w. If f unlearns D_e, w is nearly constant.
Averaging the likelihood under those weights instead can be far too low with no warning from k.

    importance   the optimal deletion rule on the draws as they are
    unlearned    the draws moved by the unlearner's update
    refined      the same after fitting a Gaussian to the retained rows, and bent if need be
    refit        new NUTS draws, bridged to the old ones
"""

from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

from avu.core.arrays import Positions, Vectors
from avu.core.averages import MAX_PARETO_K, log_of_mean, smooth
from avu.core.gaussian import Gaussian
from avu.core.rows import Rows
from avu.crossval import moves
from avu.crossval.folds import Deletions
from avu.crossval.moves import Move, Own
from avu.fitted.frame import Snapshot
from avu.learners.nuts import CHAINS, sample_posterior
from avu.learners.variational import Variational
from avu.models.model import PerDraw, log_joints
from avu.unlearners.state import Statistic
from avu.unlearners.unlearner import Unlearner

METHODS = ("importance", "unlearned", "refined", "refit")
# Monte Carlo errors in nats, chosen by hand. Below them in turn, a deletion needs no moving, needs
# no more draws, needs no refining, and passes.
_AS_IT_IS, _ENOUGH, _TOLERABLE, _MAX_ERROR = 0.002, 0.005, 0.015, 0.03
# Above this k the weights have no variance. The stated error then runs low, so a third must do.
_SAFE_K = 0.5
# Bending costs d^3 a draw, which in a wider model is as much as a refit.
_MAX_BENT_PARAMETERS = 48
# Chosen by hand: the draws and the deletions in one compiled call, and the batches of a chain.
_BLOCK, _MAX_BATCH, _BATCHES = 256, 32, 40
# Loose by choice, since the weights correct what the fit leaves.
_REFINER = Variational(1e-4, 200)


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
        highest_k = np.inf if self.method == "refit" else _SAFE_K
        return self.within(_MAX_ERROR, highest_k) or self.within(_MAX_ERROR / 3)

    @property
    def good(self) -> bool:
        return self.passed and self.error <= _TOLERABLE

    @property
    def needs_more_draws(self) -> bool:
        return not np.isnan(self.error) and not self.within(_ENOUGH, MAX_PARETO_K)

    @property
    def rank(self) -> tuple[bool, bool, float]:
        """Lower is better."""
        error = np.nan_to_num(self.error, nan=np.inf)
        return not self.passed, not self.pareto_k <= MAX_PARETO_K, error


def from_weights(method: str, log_weights: PerDraw, in_chain_order: bool) -> Estimate:
    """Draws that are not in chain order must be far enough apart to count as independent."""
    weights = smooth(log_weights)
    error = weights.standard_error
    if in_chain_order:
        error = float(np.maximum(error, _batch_error(weights.ratios)))
    return Estimate(
        -weights.log_mean, error, weights.pareto_k, weights.effective_size, weights.reliable, method
    )


def from_bridge(full: PerDraw, retained: PerDraw, converged: bool) -> Estimate:
    """The optimal bridge (Bennett 1976; Meng and Wong 1996), given log w at draws of p(W | D)
    and at draws of p(W | D_r) mapped back. With equally many of each, c = log E w solves

        mean sigmoid(log w - c) over the first = mean sigmoid(c - log w) over the second.

    Its terms are bounded, so it needs no check on a tail. Its k is that of those terms.
    """
    both = np.concatenate([full, retained])
    if np.isnan(both).any() or not np.isfinite(both).any():
        return Estimate(np.nan, np.inf, np.nan, 0.0, False, "refit")
    finite = both[np.isfinite(both)]
    ends = finite.min() - 50, finite.max() + 50
    root = brentq(lambda c: expit(full - c).mean() - expit(c - retained).mean(), *ends)
    sides = expit(full - root), expit(root - retained)
    error = float(np.hypot(*(_batch_error(side) / side.mean() for side in sides)))
    terms = smooth(-np.logaddexp(0, root - full))
    reliable = converged and terms.effective_size > 50 and not np.isnan(terms.pareto_k)
    return Estimate(-root, error, terms.pareto_k, terms.effective_size, bool(reliable), "refit")


def _batch_error(values: PerDraw) -> float:
    """The standard error of a mean along a Markov chain, by batch means."""
    means = values[: len(values) // _BATCHES * _BATCHES].reshape(_BATCHES, -1).mean(1)
    return float(means.std(ddof=1) / np.sqrt(_BATCHES))


class Screening(NamedTuple):
    """What the unmoved draws say: plain PSIS, and the deleted rows' fit in the full posterior."""

    plain: Estimate
    mean_log_likelihood: float
    log_mean_likelihood: float


class Weigher:
    """Without a `seed` for refits, there are none."""

    def __init__(self, state: Snapshot, deletions: Deletions, seed: int | None):
        assert state.draws is not None
        self.model, self.old, self.deletions = state.frame.model, state.statistic, deletions
        self.draws, self.seed = np.concatenate(state.draws), seed
        self._base = self._log_joints(deletions.terms, self.draws)
        # Each block takes every so many draws, so that the first few are nearly independent.
        count = len(self.draws)
        self._order = np.argsort(np.arange(count) % -(-count // _BLOCK), kind="stable")
        self._batch = int(np.clip(2**22 // self.old.precision.size, 1, _MAX_BATCH))

    def estimate_all(
        self, unlearner: Unlearner, on_done: Callable[[], Any]
    ) -> tuple[list[Screening], list[Estimate]]:
        screenings, waiting = [], []
        for i, screening in enumerate(self.unmoved(self.deletions)):
            screenings.append(screening)
            if screening.plain.within(_AS_IT_IS, _SAFE_K):
                on_done()
            else:
                waiting.append(i)
        estimates = [screening.plain for screening in screenings]
        own = moves.find_own_effects(self.model, self.deletions, self.draws[0])
        for slots, count in self._batches(np.array(waiting, int)):
            batch = self.deletions.changes(slots), own[slots], count
            guesses, maps = jax.device_get(moves.unlearned(self.model, unlearner, self.old, *batch))
            for slot, found in enumerate(self._moved("unlearned", slots[:count], maps)):
                i, guess = int(slots[slot]), Gaussian(*(part[slot] for part in guesses))
                estimates[i] = found if found.good else self._rescued(i, own[i], found, guess)
                on_done()
        return screenings, estimates

    def unmoved(self, deletions: Deletions) -> Iterator[Screening]:
        for slots, count in self._batches(np.arange(len(deletions))):
            losses = moves.deleted_losses(self.model, deletions.changes(slots), self.draws, count)
            for loss in np.asarray(losses)[:count]:
                plain = from_weights("importance", loss, True)
                yield Screening(plain, -loss.mean(), log_of_mean(-loss))

    def _batches(self, chosen: Positions) -> Iterator[tuple[Positions, int]]:
        """Each is padded to one size, and comes with its true length."""
        parts = (chosen[at : at + self._batch] for at in range(0, len(chosen), self._batch))
        return ((np.resize(part, self._batch), len(part)) for part in parts)

    def _moved(self, method: str, chosen: Positions, maps: Move) -> list[Estimate]:
        """Each round takes four times as many draws, for the deletions that still need them."""
        total, used, active = len(self.draws), 0, np.arange(len(chosen))
        log_weights, results = np.empty((len(chosen), total)), dict[int, Estimate]()
        while count := len(active):
            slots, goal = np.resize(active, self._batch), min(total, max(_BLOCK, 4 * used))
            weights = np.stack([self.deletions.retained(i).weight for i in chosen[slots]])
            changes = self.deletions.changes(chosen[slots])
            batch = weights, changes, Move(*(part[slots] for part in maps))
            fixed = jax.device_put((self.old.lowered("gaussian"), self.deletions.terms, batch))
            for start in range(used, goal, _BLOCK):
                block = np.resize(self._order[start : start + _BLOCK], _BLOCK)
                joints = moves.moved_log_joints(self.model, *fixed, self.draws[block], count)
                log_weights[active[:, None], block] = np.asarray(joints)[:count] - self._base[block]
            used = goal
            for slot in active.tolist():
                seen = log_weights[slot] if used == total else log_weights[slot, self._order[:used]]
                results[slot] = from_weights(method, seen, used == total)
            active = active[[used < total and results[int(i)].needs_more_draws for i in active]]
        return [results[slot] for slot in range(len(chosen))]

    def _rescued(self, i: int, own: Own, estimate: Estimate, guess: Gaussian) -> Estimate:
        old, retained, rank = self.old, self.deletions.retained(i), attrgetter("rank")
        start = guess if estimate.reliable else old.posterior
        new = jax.device_get(_REFINER.fit(self.model, old.prior, retained, start).posterior)
        maps = jax.tree.map(lambda x: np.array([x]), moves.move_between(old.posterior, new, own))
        estimate = min(*self._moved("refined", np.array([i]), maps), estimate, key=rank)
        if not estimate.good and len(new.mean) <= _MAX_BENT_PARAMETERS:
            estimate = min(self._bent(i, retained, new), estimate, key=rank)
        if estimate.passed or self.seed is None:
            return estimate
        return self._bridged(retained, new, self.seed + 1 + i)

    def _bent(self, i: int, retained: Rows, new: Gaussian) -> Estimate:
        """By the map that also changes the skew, where T(D) holds it."""
        renewed = Statistic(self.old.rung).of(self.model, 1.0, self.old.prior, new, retained)
        change = self.deletions.changes(np.array([i])).each(lambda part: part[0])
        bent, log_dets = moves.bent_draws(self.model, self.old, renewed, change, self.draws)
        log_weights = self._log_joints(retained, bent) + log_dets - self._base
        return from_weights("refined", log_weights, True)

    def _bridged(self, retained: Rows, new: Gaussian, seed: int) -> Estimate:
        old, per_chain = self.old, len(self.draws) // CHAINS
        chains = sample_posterior(self.model, old.prior, retained, new, per_chain, seed)
        if chains.problem:  # longer chains, thinned to the same length
            chains = sample_posterior(self.model, old.prior, retained, new, 3 * per_chain, seed)
            chains = chains._replace(draws=chains.draws[:, ::3])
        move = moves.move_between(old.posterior, new, np.zeros(0, int))
        matrix, shift, log_det, _ = jax.device_get(move)
        fresh, terms = np.concatenate(chains.draws), self.deletions.terms
        own, back = self.draws[: len(fresh)], np.linalg.solve(matrix.T, (fresh - shift).T).T
        sides = (
            self._log_joints(retained, after) + log_det - self._log_joints(terms, before)
            for before, after in ((own, own @ matrix + shift), (back, fresh))
        )
        return from_bridge(next(sides), next(sides), chains.problem is None)

    def _log_joints(self, rows: Rows, draws: Vectors) -> PerDraw:
        return np.asarray(log_joints(self.model, self.old.prior, rows, draws))
