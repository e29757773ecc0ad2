"""Estimates each deletion's log p(D_e | D_r), by the cheapest method that passes its diagnostics.

D is all the rows, D_e the deleted ones and D_r the rest. For draws W of p(W | D) and an invertible
map f, let w = p(f(W), D_r) det f'(W) / p(W, D). Then E w = p(D_r) / p(D), so

    log p(D_e | D_r) = -log E w.

If f unlearns D_e, w is nearly constant. Averaging the likelihood under those weights instead can be
far too low, with no warning from the Pareto k. The methods, from the cheapest, are:

    importance   the optimal deletion rule on the draws as they are
    unlearned    the draws moved by the unlearner's update, or each group's effects moved
    refined      the same with a better map, such as from a Gaussian fit to the retained rows
    refit        new NUTS draws, joined to the old ones by bridge sampling
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

from avu.core.arrays import Array, Matrix, Positions, Vector, Vectors
from avu.core.averages import (
    MAX_PARETO_K,
    MIN_EFFECTIVE,
    chain_error,
    log_of_mean,
    pareto_limit,
    smooth,
)
from avu.core.gaussian import Gaussian
from avu.core.rows import Rows
from avu.crossval import moves
from avu.crossval.folds import Deletions
from avu.crossval.moves import Move
from avu.learners.hierarchical import fit_groups
from avu.learners.nuts import CHAINS, sample_posterior
from avu.learners.starts import slopes_of
from avu.learners.variational import Variational
from avu.models.model import PerDraw, log_joints
from avu.statistics.state import Statistic
from avu.store.snapshot import Snapshot
from avu.unlearners.flow.network import shipped_flow
from avu.unlearners.unlearner import Unlearner

METHODS = ("importance", "unlearned", "refined", "refit")
# Monte Carlo errors in nats, chosen by hand. Below them in turn, a deletion needs no moving, needs
# no more draws, needs no refining, and passes.
_AS_IT_IS, _ENOUGH, _TOLERABLE, _MAX_ERROR = 0.002, 0.005, 0.015, 0.03
# Above this k the weights have no variance. The stated error then runs low, so a third must do.
_SAFE_K = 0.5
# Bending costs d^3 a draw, which in a wider model is as much as a refit.
_MAX_BENT_PARAMETERS = 48
# Chosen by hand: the draws and the deletions in one compiled call.
_BLOCK, _MAX_BATCH = 256, 32
# A move reads every row. So that the work stays linear, only so many deletions that are good
# enough already are moved: those with the largest errors.
_MAX_IMPROVED = 128
# Loose by choice, since the weights correct what the fit leaves.
_REFINER = Variational(1e-4, 200)


class Estimate(NamedTuple):
    """One estimate of a deletion's log p(D_e | D_r), with its diagnostics.

    Attributes:
        log_predictive, error: The estimate and its Monte Carlo standard error, in nats.
        pareto_k, effective_draws, reliable: The diagnostics of its weights, as in `Smoothed`.
        method: One of `METHODS`.
        problem: Why a refit's chains did not converge, or None.
        k_limit: The largest Pareto k that can be trusted with this many draws.
    """

    log_predictive: float
    error: float
    pareto_k: float
    effective_draws: float
    reliable: bool
    method: str
    problem: str | None = None
    k_limit: float = MAX_PARETO_K  # for the number of draws behind it

    def within(self, error: float, pareto_k: float = np.inf) -> bool:
        """Says whether it is reliable, and its error and k are within these limits and not NaN."""
        return self.reliable and self.error <= error and self.pareto_k <= pareto_k

    @property
    def passed(self) -> bool:
        """Whether it is accurate enough to report. A heavy tail calls for a smaller error."""
        highest_k = np.inf if self.method == "refit" else _SAFE_K
        return self.within(_MAX_ERROR, highest_k) or self.within(_MAX_ERROR / 3)

    @property
    def reason(self) -> str:
        """Why it does not pass, or an empty string."""
        if self.passed or self.problem:
            return self.problem or ""
        if not np.isfinite(self.log_predictive):
            return "the density is not finite at some draws"
        if not self.effective_draws >= MIN_EFFECTIVE:
            return f"only {self.effective_draws:.0f} draws are effective"
        tail = f", and the weights have a heavy tail (Pareto k {self.pareto_k:.2f})"
        return f"the Monte Carlo error is {self.error:.2g}" + tail * (not self.pareto_k <= _SAFE_K)

    def beside(self, other: "Estimate") -> "Estimate":
        """Returns the better of two estimates of the same deletion.

        If the other also passes, is nearly as precise, and differs by more than their errors
        explain, the result's error is raised to half the gap between them.
        """
        best, worse = sorted([self, other], key=lambda estimate: estimate.rank)
        gap = abs(best.log_predictive - worse.log_predictive)
        comparable = worse.passed and worse.error < 3 * best.error
        if comparable and gap > 3 * np.hypot(best.error, worse.error):
            return best._replace(error=max(best.error, gap / 2))
        return best

    @property
    def good(self) -> bool:
        """Whether it passes with an error so small that no costlier method need be tried."""
        return self.passed and self.error <= _TOLERABLE

    @property
    def needs_more_draws(self) -> bool:
        """Whether its error or its tail calls for more draws. A NaN error does not."""
        return not np.isnan(self.error) and not self.within(_ENOUGH, self.k_limit)

    @property
    def rank(self) -> tuple[bool, bool, float]:
        """A key for sorting, best first: by passing, then by the tail, and then by the error."""
        error = np.nan_to_num(self.error, nan=np.inf)
        return not self.passed, not self.pareto_k <= self.k_limit, error


def from_weights(method: str, log_weights: PerDraw, in_chain_order: bool) -> Estimate:
    """Estimates log p(D_e | D_r) as -log E w, from Pareto-smoothed importance weights.

    Args:
        method: One of `METHODS`, for the map that gave the weights.
        log_weights: log w at each draw.
        in_chain_order: Whether the draws are in the order of their chains, so that the error can
            allow for autocorrelation. If not, they must be far enough apart to count as
            independent.
    """
    weights = smooth(log_weights)
    ratios = np.asarray(weights.ratios)
    error = float(chain_error(ratios)) if in_chain_order else weights.standard_error
    if method != "importance":
        # A map that throws some draws far out leaves as much of the target bare, and the weights
        # show that only by being very small.
        spread = np.maximum(weights.log_weights - weights.log_mean, -5).std()
        error = float(np.maximum(error, spread / np.sqrt(len(log_weights))))
    diagnostics = weights.pareto_k, weights.effective_size, weights.reliable
    limit = pareto_limit(len(log_weights))
    return Estimate(-weights.log_mean, error, *diagnostics, method, k_limit=limit)


def from_bridge(full: PerDraw, retained: PerDraw, problem: str | None = None) -> Estimate:
    """Estimates log p(D_e | D_r) as -log E w, by optimal bridge sampling.

    With equally many draws of each posterior, c = log E w solves

        mean sigmoid(log w - c) over the first = mean sigmoid(c - log w) over the second.

    Its terms are bounded, so it needs no check on a tail. Its Pareto k is that of the first terms.

    Args:
        full: log w at draws of p(W | D).
        retained: log w at draws of p(W | D_r) that have been mapped back through f.
        problem: Why the retained posterior's chains did not converge, or None.

    References:
        Bennett (1976), Efficient estimation of free energy differences from Monte Carlo data.
        Meng and Wong (1996), Simulating ratios of normalizing constants via a simple identity.
    """
    both = np.concatenate([full, retained])
    if np.isnan(both).any() or not np.isfinite(both).any():
        return Estimate(np.nan, np.inf, np.nan, 0.0, False, "refit")
    finite = both[np.isfinite(both)]
    ends = finite.min() - 50, finite.max() + 50
    root = brentq(lambda c: expit(full - c).mean() - expit(c - retained).mean(), *ends)
    sides = expit(full - root), expit(root - retained)
    error = float(np.hypot(*(chain_error(side) / side.mean() for side in sides)))
    terms = smooth(-np.logaddexp(0, root - full))
    reliable = not problem and terms.effective_size > MIN_EFFECTIVE and not np.isnan(terms.pareto_k)
    diagnostics = terms.pareto_k, terms.effective_size, bool(reliable)
    return Estimate(-root, error, *diagnostics, "refit", problem, pareto_limit(len(full)))


class Screening(NamedTuple):
    """What the draws say of a deletion before they are moved.

    Attributes:
        plain: The estimate by plain Pareto-smoothed importance sampling.
        mean_log_likelihood: E log p(D_e | W, D_r), under the full posterior.
        log_mean_likelihood: log E p(D_e | W, D_r), likewise.
    """

    plain: Estimate
    mean_log_likelihood: float
    log_mean_likelihood: float


# A deletion, its estimate, and the Gaussian that steered it, if one did.
_Attempt = tuple[int, Estimate, Gaussian | None]


class FoldEstimator:
    """Estimates the predictive density of each deletion, from one set of posterior draws.

    Args:
        snapshot: The fit to all the rows, which must hold draws.
        deletions: The rows that each deletion takes out.
        seed: For refits. With None, no deletion is refitted.
    """

    def __init__(self, snapshot: Snapshot, deletions: Deletions, seed: int | None):
        assert snapshot.state.draws is not None
        self.model, self.deletions = snapshot.preprocessor.model, deletions
        self.old = replace(snapshot.state, draws=None)
        self.draws, self.seed = np.concatenate(snapshot.state.draws), seed
        # Each block takes every so many draws, so that the first few are nearly independent.
        count = len(self.draws)
        self._order = np.argsort(np.arange(count) % -(-count // _BLOCK), kind="stable")
        self._batch = int(np.clip(2**22 // self.old.precision.size, 1, _MAX_BATCH))

    @functools.cached_property
    def _base(self) -> PerDraw:
        return self._log_joints(self.deletions.terms, self.draws)

    def estimate_all(
        self, unlearner: Unlearner, on_done: Callable[[int], Any]
    ) -> tuple[list[Screening], list[Estimate]]:
        """Estimates every deletion, and tries costlier methods on those that need them.

        Args:
            unlearner: The method whose update moves the draws.
            on_done: It is called with the number of deletions that have just been finished.

        Returns:
            For each deletion, what the unmoved draws say, and the best estimate, which may not
            pass.
        """
        screenings = list(self.unmoved(self.deletions))
        estimates = [screening.plain for screening in screenings]
        worst = np.argsort([-plain.error * plain.good for plain in estimates])[:_MAX_IMPROVED]
        wanted = np.array([not plain.good for plain in estimates])
        wanted[worst] |= [not estimates[i].within(_AS_IT_IS, _SAFE_K) for i in worst]
        on_done(int((~wanted).sum()))
        grouped = getattr(self.model, "groups", None)
        attempts = (self._by_groups if grouped else self._by_unlearning)(unlearner, wanted)
        for i, found, guess in attempts if wanted.any() else ():
            found = found.beside(estimates[i])
            estimates[i] = found if found.good else self._rescued(i, found, guess)
            on_done(1)
        return screenings, estimates

    def _by_unlearning(self, unlearner: Unlearner, wanted: Array) -> Iterator[_Attempt]:
        for slots, count in self._batches(np.flatnonzero(wanted)):
            guesses, maps = self._unlearned(unlearner, slots, count)
            for slot, found in enumerate(self._moved("unlearned", slots[:count], maps)):
                yield int(slots[slot]), found, Gaussian(*(part[slot] for part in guesses))

    def _by_groups(self, unlearner: Unlearner, wanted: Array) -> Iterator[_Attempt]:
        from avu.crossval.effects import GroupWeights  # NumPyro is slow to import

        model: Any = self.model
        weights, shared = GroupWeights(model, self.deletions, self.draws), model.groups.shared
        # A round costs the same for any number of groups, so whole groups all take part.
        terms, removed = self.deletions.terms, self.deletions.removed
        touched = (np.unique(model.group_of(terms.take(part))) for part in removed)
        whole = sum(map(len, touched)) <= len(model.groups.own)
        for i, log_weights in weights.in_place(np.flatnonzero(wanted | whole)):
            found, guess, first = from_weights("unlearned", log_weights, True), None, None
            # In a small model a move costs little, so it is held to more.
            done = found.good and (model.sparse or found.within(_AS_IT_IS))
            if not (done or model.sparse):
                guesses = self._unlearned(unlearner, np.resize(i, self._batch), 1)[0]
                guess = Gaussian(*(part[0] for part in guesses))
                pair = (_marginal(q, shared) for q in (self.old.posterior, guess))
                first = jax.device_get(moves.move_between(*pair))[:2]
            if not done:
                refined = from_weights("refined", weights.moved(i, log_weights, first), True)
                found = refined.beside(found)
            yield i, found, guess

    def _unlearned(self, unlearner: Unlearner, slots: Positions, count: int) -> Any:
        changes = self.deletions.changes(slots)
        return jax.device_get(moves.unlearned(self.model, unlearner, self.old, changes, count))

    def unmoved(self, deletions: Deletions) -> Iterator[Screening]:
        """Yields a `Screening` of each of these deletions, in order."""
        for slots, count in self._batches(np.arange(len(deletions))):
            losses = moves.deleted_losses(self.model, deletions.changes(slots), self.draws, count)
            for loss in np.asarray(losses)[:count]:
                plain = from_weights("importance", loss, True)
                yield Screening(plain, -loss.mean(), log_of_mean(-loss))

    def _batches(self, chosen: Positions) -> Iterator[tuple[Positions, int]]:
        """Yields batches of deletions that are padded to one size, each with its true length."""
        for start in range(0, len(chosen), self._batch):
            part = chosen[start : start + self._batch]
            yield np.resize(part, self._batch), len(part)

    def _moved(self, method: str, chosen: Positions, maps: Move) -> list[Estimate]:
        """Estimates deletions under affine maps, with four times the draws in each new round."""
        total, used, active = len(self.draws), 0, np.arange(len(chosen))
        log_weights, results = np.empty((len(chosen), total)), dict[int, Estimate]()
        while count := len(active):
            slots, goal = np.resize(active, self._batch), min(total, max(_BLOCK, 4 * used))
            weights = np.stack([self.deletions.retained(i).weight for i in chosen[slots]])
            batch = weights, Move(*(part[slots] for part in maps))
            fixed = jax.device_put((self.old.prior, self.deletions.terms, batch))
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

    def _rescued(self, i: int, estimate: Estimate, guess: Gaussian | None) -> Estimate:
        """Improves a poor estimate by a variational fit to the retained rows, then by a refit."""
        old, retained = self.old, self.deletions.retained(i)
        groups = getattr(self.model, "sparse", None)
        if groups and (estimate.passed or self.seed is None):
            return estimate
        if groups:
            slopes = slopes_of(self.model, retained.padded())
            new = fit_groups(groups, slopes, old.posterior, _REFINER.tolerance, float).posterior
        else:
            start = guess if guess and np.isfinite(guess.mean).all() else old.posterior
            new = jax.device_get(_REFINER.fit(self.model, old.prior, retained, start).posterior)
            maps = jax.tree.map(lambda x: np.array([x]), moves.move_between(old.posterior, new))
            estimate = self._moved("refined", np.array([i]), maps)[0].beside(estimate)
            if not estimate.good and len(new.mean) <= _MAX_BENT_PARAMETERS:
                estimate = self._bent(i, retained, new).beside(estimate)
        if estimate.passed or self.seed is None:
            return estimate
        return self._bridged(retained, new, self.seed + 1 + i)

    def _bent(self, i: int, retained: Rows, new: Gaussian) -> Estimate:
        """Estimates a deletion with the map that also corrects the skew, if T(D) holds it."""
        renewed = Statistic(self.old.rung).of(self.model, 1.0, self.old.prior, new, retained)
        bent, log_dets = shipped_flow().moved(self.old, renewed, self.draws)
        log_weights = self._log_joints(retained, bent) + log_dets - self._base
        return from_weights("refined", log_weights, True)

    def _bridged(self, retained: Rows, new: Gaussian, seed: int) -> Estimate:
        """Samples the retained posterior afresh, and bridges its draws to the old ones."""
        old, per_chain = self.old, len(self.draws) // CHAINS
        chains = sample_posterior(self.model, old.prior, retained, new, per_chain, seed)
        if chains.problem:  # longer chains, thinned to the same length
            chains = sample_posterior(self.model, old.prior, retained, new, 3 * per_chain, seed)
            chains = chains._replace(draws=chains.draws[:, ::3])
        fresh, terms = np.concatenate(chains.draws), self.deletions.terms
        own = self.draws[: len(fresh)]

        def log_weights(before: Vectors, after: Vectors, log_det: Any) -> PerDraw:
            return self._log_joints(retained, after) + log_det - self._log_joints(terms, before)

        def bridge(matrix: Matrix, shift: Vector, log_det: Any) -> Estimate:
            back = np.linalg.solve(matrix.T, (fresh - shift).T).T
            full = log_weights(own, own @ matrix + shift, log_det)
            return from_bridge(full, log_weights(back, fresh, log_det), chains.problem)

        # In a funnel the draws overlap better where they are.
        moved = bridge(*jax.device_get(moves.move_between(old.posterior, new)))
        identity = np.eye(own.shape[1]), 0 * new.mean, 0.0
        return moved if moved.good else moved.beside(bridge(*identity))

    def _log_joints(self, rows: Rows, draws: Vectors) -> PerDraw:
        return np.asarray(log_joints(self.model, self.old.prior, rows, draws))


def _marginal(q: Gaussian, kept: Positions) -> Gaussian:
    return Gaussian(q.mean[kept], np.linalg.inv(np.linalg.inv(q.precision)[np.ix_(kept, kept)]))
