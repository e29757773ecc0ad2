"""Turns a share of a retrain's time into a number of steps for each method."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np

from avu.research.neural.trials import Member, TrialSetup
from avu.unlearners.scrubs.scrub import Scrub

# Chosen by hand: the calls that are timed, and the share of a budget that is aimed at, which leaves
# room for the clock's noise, and for a request that finds the processor's caches cold.
_REPEATS, _AIM = 15, 0.86
# An amortized descent of fewer steps does nothing useful, so it overruns its time instead.
FEWEST_STEPS = 8


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    """Gives the result of some work on the device, and its seconds by the clock."""
    start = time.perf_counter()
    return jax.block_until_ready(work()), time.perf_counter() - start


def steps_within(share_of: Callable[[int], float], share: float, guess: int) -> int:
    """Finds how many steps fit into a share of a retrain's time.

    Args:
        share_of: Measures the share that so many steps take. It is taken to be linear in them.
        share: The budget.
        guess: About how many fit. It is measured there and at a quarter of that.

    Returns:
        The number of steps, which is from 1 to twenty times the guess.
    """
    few, many = max(guess // 4, 1), max(guess, 4)
    short, long = share_of(few), share_of(many)
    slope = max((long - short) / (many - few), 1e-9)
    return int(np.clip(many + (_AIM * share - long) / slope, 1, 20 * many))


def budgets(
    setup: TrialSetup,
    member: Member,
    methods: Mapping[str, Scrub],
    leaders: Mapping[str, float],
    most: int,
    known: Mapping[str, int],
) -> dict[str, int]:
    """Gives each iterative method the steps that fit into its time, on this machine.

    Args:
        setup, member: How networks are trained, and one request to time.
        methods: By name.
        leaders: The share of a retrain's time for each amortized method. Every other method gets
            that of the one that reads the same rows, or the time that it takes if that is more.
        most: The most steps of an amortized method.
        known: Steps that are already fixed. They are kept.

    Returns:
        The steps of each. A method that cannot run gets its default, and fails when it is measured.
    """
    retrain = partial(setup.retrained, member.retained, member.seed)
    whole = setup.learner.epochs * len(member.retained.y) / setup.learner.batch

    def share_of(method: Scrub, steps: int) -> float:
        serve = partial(member.serve, setup.model, jax.device_put(method.replace(budget=steps)))
        jax.block_until_ready((serve(), retrain()))  # compiles them
        # They take turns, so that other work on the machine slows both alike.
        shares = [
            np.median([timed(serve)[1] for _ in range(3)]) / timed(retrain)[1]
            for _ in range(_REPEATS // 3)
        ]
        return float(np.median(shares))

    steps, shares = dict(known), {}
    waiting = {name: own for name, own in methods.items() if own.iterative and name not in known}
    for name, share in leaders.items():
        measure = partial(share_of, methods[name])
        if waiting.pop(name, None):
            found = steps_within(measure, share, int(share * whole / 4))
            steps[name] = min(max(found, FEWEST_STEPS), most)
        overruns = waiting and steps[name] <= FEWEST_STEPS
        shares[methods[name].reads_retained] = max(share, measure(steps[name]) if overruns else 0)
    for name, method in waiting.items():
        share = shares[method.reads_retained]
        try:
            steps[name] = steps_within(partial(share_of, method), share, int(share * whole))
        except Exception:  # the user's own code can raise anything
            steps[name] = method.budget
    return steps
