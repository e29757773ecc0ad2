"""The full posterior's draws, and their importance weights under each kind of move."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from avu.crossval import proposals
from avu.crossval.deletions import Deletions
from avu.crossval.estimates import Estimate, from_bridge, from_weights
from avu.crossval.proposals import Move
from avu.learners.nuts import CHAINS, sample_posterior
from avu.models.densities import log_joints
from avu.statistics.statistic import summarise
from avu.stored.state import State
from avu.values.gaussian import Gaussian
from avu.values.pareto import MAX_PARETO_K, log_of_mean
from avu.values.precision import Array

# At this Monte Carlo error, in nats, a deletion needs no more draws.
_ENOUGH = 0.005
_BLOCK, _MAX_BATCH = 256, 32


class Screening(NamedTuple):
    """What the unmoved draws say: plain PSIS, and the deleted rows' fit in the full posterior."""

    plain: Estimate
    mean_log_likelihood: float
    log_mean_likelihood: float


class Weigher:
    def __init__(self, state: State, deletions: Deletions):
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
        renewed = summarise(old.rung, self.model, 1.0, old.prior, new, retained)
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
