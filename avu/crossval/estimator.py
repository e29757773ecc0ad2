"""Each deletion gets the cheapest method that is precise enough.

importance   the optimal deletion rule on the draws as they are
unlearned    the draws moved by the unlearner's update
refined      the same after fitting a Gaussian to the retained rows, and bent if that is not enough
refit        new NUTS draws, bridged to the old ones
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from avu.crossval import proposals
from avu.crossval.deletions import Deletions
from avu.crossval.estimates import Estimate, better, from_bridge, from_weights
from avu.learners.nuts import CHAINS, sample_posterior
from avu.learners.variational import Variational
from avu.models.densities import log_joints
from avu.statistics.statistic import summarise
from avu.stored.state import State
from avu.unlearners.base import Unlearner
from avu.values.gaussian import Gaussian
from avu.values.pareto import MAX_PARETO_K
from avu.values.precision import Array

# Monte Carlo errors, in nats, at which a fold needs no moving, no more draws, and no refining.
_AS_IT_IS, _ENOUGH_DRAWS, _GOOD = 0.002, 0.005, 0.015
_SAFE_K = 0.5
_BLOCK, _MAX_BATCH = 256, 32
_REFINER = Variational(1e-4, 200)


class Screening(NamedTuple):
    """What the unmoved draws say: plain PSIS, and the deleted rows' fit in the full posterior."""

    plain: Estimate
    mean_log_likelihood: float
    log_mean_likelihood: float


class Estimator:
    def __init__(self, state: State, deletions: Deletions, unlearner: Unlearner, seed: int):
        assert state.draws is not None
        self._model, self._statistic = state.frame.model, state.statistic
        self._prior, self._old = state.statistic.prior, state.statistic.posterior
        self._deletions, self._unlearner, self._seed = deletions, unlearner, seed
        self._draws = np.concatenate(state.draws)
        self._base = np.asarray(log_joints(self._model, self._prior, deletions.terms, self._draws))
        # Each block takes every so many draws, so that the first few are nearly independent.
        count = len(self._draws)
        stride = -(-count // _BLOCK)
        self._order = np.argsort(np.arange(count) % stride, kind="stable")
        self._batch = int(np.clip(2**22 // self._old.precision.size, 1, _MAX_BATCH))

    def screen(self, deletions: Deletions, chosen: Array) -> list[Screening]:
        changes = deletions.changes(self._padded(chosen))
        losses = np.asarray(
            proposals.deleted_losses(self._model, changes, self._draws, len(chosen))
        )[: len(chosen)]
        least = losses.min(1)
        likelihoods = np.log(np.exp(least[:, None] - losses).mean(1)) - least
        return [
            Screening(from_weights("importance", loss, True), -loss.mean(), likelihood)
            for loss, likelihood in zip(losses, likelihoods, strict=True)
        ]

    def batches(self, count: int) -> Iterator[Array]:
        for start in range(0, count, self._batch):
            yield np.arange(start, min(count, start + self._batch))

    def run(
        self, refit: bool, on_done: Callable[[int], Any]
    ) -> tuple[list[Screening], list[Estimate]]:
        screenings: list[Screening] = []
        for chosen in self.batches(len(self._deletions)):
            screenings += self.screen(self._deletions, chosen)
            on_done(sum(_precise(screenings[i].plain) for i in chosen))
        estimates = [screening.plain for screening in screenings]
        waiting = np.flatnonzero([not _precise(estimate) for estimate in estimates])
        for positions in self.batches(len(waiting)):
            chosen = waiting[positions]
            changes = self._deletions.changes(self._padded(chosen))
            guesses, moves = jax.device_get(
                proposals.unlearned(
                    self._model, self._unlearner, self._statistic, changes, len(chosen)
                )
            )
            for slot, (i, estimate) in enumerate(
                zip(chosen, self._weigh("unlearned", chosen, moves), strict=True)
            ):
                if not estimate.within(_GOOD):
                    guess = Gaussian(guesses.mean[slot], guesses.precision[slot])
                    estimate = self._rescue(i, estimate, guess, refit)
                estimates[i] = estimate
                on_done(1)
        return screenings, estimates

    def _weigh(self, method: str, chosen: Array, moves: proposals.Move) -> list[Estimate]:
        """Take four times as many draws at each round, for the deletions that still need them."""
        terms, total = self._deletions.terms, len(self._draws)
        log_weights, used = np.empty((len(chosen), total)), 0
        results: dict[int, Estimate] = {}
        active = np.arange(len(chosen))
        while len(active):
            slots = self._padded(active)
            weights = np.stack([self._deletions.weights(i) for i in chosen[slots]])
            own = proposals.Move(*(part[slots] for part in moves))
            fixed = jax.device_put((self._prior, terms, weights, own))
            goal = min(total, max(_BLOCK, 4 * used))
            for start in range(used, goal, _BLOCK):
                block = np.resize(self._order[start : start + _BLOCK], _BLOCK)
                joints = proposals.moved_log_joints(
                    self._model, *fixed, self._draws[block], len(active)
                )
                log_weights[active[:, None], block] = (
                    np.asarray(joints)[: len(active)] - self._base[block]
                )
            used = goal
            for slot in active:
                seen = log_weights[slot] if used == total else log_weights[slot, self._order[:used]]
                results[slot] = from_weights(method, seen, used == total)
            unfinished = [
                used < total
                and not np.isnan(results[slot].error)
                and not results[slot].within(_ENOUGH_DRAWS, MAX_PARETO_K)
                for slot in active
            ]
            active = active[unfinished]
        return [results[slot] for slot in range(len(chosen))]

    def _rescue(self, i: int, estimate: Estimate, guess: Gaussian, refit: bool) -> Estimate:
        model, prior, retained = self._model, self._prior, self._deletions.retained(i)
        fit = _REFINER.fit(model, prior, retained, guess if estimate.reliable else self._old)
        new = jax.device_get(fit.posterior)
        move = jax.device_get(proposals.move_between(self._old, new))
        (refined,) = self._weigh(
            "refined", np.array([i]), jax.tree.map(lambda part: part[None], move)
        )
        estimate = better(estimate, refined)
        if not estimate.within(_GOOD) and self._statistic.higher is not None:
            renewed = summarise("cubic", model, 1.0, prior, new, retained)
            change = self._deletions.changes(np.array([i])).take(0)
            moved, log_dets = proposals.bent_draws(
                model, self._statistic, renewed, change, self._draws
            )
            log_weights = log_joints(model, prior, retained, moved) + log_dets - self._base
            estimate = better(estimate, from_weights("refined", log_weights, True))
        return self._refit(i, new, move) if refit and not estimate.passed else estimate

    def _refit(self, i: int, guide: Gaussian, move: proposals.Move) -> Estimate:
        model, prior, retained = self._model, self._prior, self._deletions.retained(i)
        per_chain = len(self._draws) // CHAINS
        chains = sample_posterior(model, prior, retained, guide, per_chain, self._seed + 1 + int(i))
        fresh = np.concatenate(chains.draws)

        def log_weights(before: Array, after: Array) -> Array:
            old = log_joints(model, prior, self._deletions.terms, before)
            return (
                np.asarray(log_joints(model, prior, retained, after) - old) + move.log_determinant
            )

        own, back = (
            self._draws[: len(fresh)],
            np.linalg.solve(move.matrix.T, (fresh - move.shift).T).T,
        )
        forward = log_weights(own, own @ move.matrix + move.shift)
        return from_bridge(forward, log_weights(back, fresh), chains.problem is None)

    def _padded(self, chosen: Array) -> Array:
        return np.resize(chosen, self._batch)


def _precise(estimate: Estimate) -> bool:
    return estimate.within(_AS_IT_IS, _SAFE_K)
