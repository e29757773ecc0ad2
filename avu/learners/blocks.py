"""Fits a softmax head with many classes, by L-BFGS with one block of the Hessian for each class."""

import math
from dataclasses import replace

import numpy as np

from avu.core.arrays import Status
from avu.core.gaussian import IndependentNormal
from avu.learners.lbfgs import Reached, descend
from avu.learners.learner import Fit
from avu.models.head_objective import HeadObjective
from avu.models.heads import ClassifierHead, Coefficients
from avu.statistics.blocks import ClassBlocks
from avu.statistics.estimate import AccumulatedError
from avu.statistics.state import State

# Chosen by hand: the passes before the blocks are taken again, and how many times they may be.
_PATIENCE, _ROUNDS = 30, 30
# In nats: where a fit stops, and what is accepted where rounding stalls it.
FIT_AIM, _USABLE = 1e-8, 1e-5
# Two classes that are confused move together more freely than their blocks say. So the error is
# taken to be so many times what the blocks make of the gradient.
UNDERSTATED = 4.0


def converged(objective: HeadObjective, w: Coefficients, aim: float = FIT_AIM) -> tuple[State, Fit]:
    """Finds the mode from any start, and computes the blocks there.

    Args:
        objective: The regularised loss.
        w: The start.
        aim: It stops within so many nats of the mode.

    Returns:
        The state, and how the fit ended.

    Raises:
        LinAlgError: If a block is singular, as it can be without a penalty.
    """
    reached = Reached(w, w, math.inf, 0.0, 0)
    for turn in range(_ROUNDS):
        rough = _blocks(objective, reached.w, rough=turn < _ROUNDS // 5)
        # The first blocks are those of a point that may be far from the mode.
        passes = _PATIENCE * min(turn + 1, 3) // 3 if not w.any() else 2 * _PATIENCE
        more = descend(objective.at, rough.times, reached.w, aim / UNDERSTATED, passes)
        stalled = reached.error / 2 < more.error < _USABLE / UNDERSTATED
        reached = more._replace(n_passes=reached.n_passes + more.n_passes + 1)
        if stalled or not UNDERSTATED * reached.error > aim:
            break
    del rough
    error = UNDERSTATED * reached.error
    status = Status.OK if error <= max(aim, _USABLE) else Status.NOT_CONVERGED
    return measured(objective, reached.w, error), Fit(None, status, reached.n_passes + 1, 2 * error)


def measured(objective: HeadObjective, w: Coefficients, error: float) -> State:
    """Computes the state at a point that is about so many nats from the mode."""
    curvature, head = _blocks(objective, w), objective.head
    precisions = np.tile(objective.penalty, len(head.outputs))
    n_rows = np.array(sum(rows.n_rows for rows in objective.parts))
    prior = IndependentNormal(0 * precisions, precisions)
    state = State(n_rows, prior, curvature, head.parameters(w), None, 0.0)
    return replace(state, accumulated=AccumulatedError.of_fit(abs(error) / 4))


def _blocks(objective: HeadObjective, w: Coefficients, rough: bool = False) -> ClassBlocks:
    assert isinstance(objective.head, ClassifierHead)
    return ClassBlocks.at(objective.head, objective.penalty, w, objective.parts, rough)
