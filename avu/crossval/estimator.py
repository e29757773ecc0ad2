"""Each deletion gets the cheapest method that is precise enough.

importance   the optimal deletion rule on the draws as they are
unlearned    the draws moved by the unlearner's update
refined      the same after fitting a Gaussian to the retained rows, and bent if that is not enough
refit        new NUTS draws, bridged to the old ones
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from avu.crossval import proposals
from avu.crossval.estimates import SAFE_K, Estimate, better
from avu.crossval.own_effects import find_own_effects
from avu.crossval.weighing import Screening, Weigher
from avu.learners.variational import Variational
from avu.unlearners.base import Unlearner
from avu.values.gaussian import Gaussian
from avu.values.precision import Array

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
