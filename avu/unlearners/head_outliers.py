"""The error of a linear head's step in the columns that hold gross outliers.

An outlier's curvature changes by a factor of e whenever its logit moves by 1, which takes only a
tiny part of a standard deviation. A series cannot see that, so such columns are judged separately.
"""

import numpy as np

from avu.core.rows import Rows
from avu.models.heads import Coefficients, PerPair
from avu.statistics.inverse import StoredInverse
from avu.statistics.magnitudes import EDGES, Outliers, outliers_in
from avu.statistics.state import State


def error_among_outliers(
    old: State[StoredInverse], new: State[StoredInverse], rows: Rows, newton: Coefficients
) -> tuple[float, bool]:
    """Estimates what outliers add to the error of a step, as the square root of a KL.

    There are three ways in which they do.

    - One that stays may hold its coefficient back from the tail of its loss, where the slope equals
      the curvature. It lets go when a Newton step moves its logit by 1.
    - One that stays may have no loss at all, until its coefficient comes near zero.
    - One that leaves is subtracted with today's curvature, which earlier requests may have changed.

    Args:
        old, new: The states before and after the rows are subtracted, at the same point.
        rows: All of them leave, or all join.
        newton: Newton's step.

    Returns:
        The error, and whether the outliers that stay supply most of any coefficient's precision.
    """
    if new.higher.magnitudes is None:
        return 0.0, False
    staying, dominated = _of_staying(new, newton)
    return staying + (0.0 if (rows.weight < 0).any() else _of_leaving(old, rows)), dominated


def _outliers(state: State[StoredInverse]) -> tuple[Outliers, PerPair]:
    """Finds them, and how many times more precision they leave than the other rows could give."""
    penalty = state.curvature.penalty
    columns, _, bulk = found = outliers_in(state.higher.magnitudes, penalty)
    if not len(columns):
        return found, np.zeros((0, 1))
    units = 1.0 * (np.arange(len(penalty)) == columns[:, None])
    most = (penalty[columns] + bulk / 4)[:, None]
    return found, 1 / (state.curvature.pair_variances(units) * most)


def _of_staying(new: State[StoredInverse], newton: Coefficients) -> tuple[float, bool]:
    (columns, first, _), excess = _outliers(new)
    if not len(columns):
        return 0.0, False
    head, outlying = new.curvature.head, np.arange(len(EDGES))[:, None] >= first
    count, _, squares = new.higher.magnitudes[..., columns] * outlying
    size, w = (squares / count.clip(1)).max(0)[:, None] ** 0.5, head.coefficients(new.mean)
    logits, moves = (size * (head.pairs @ part[:, columns]).T for part in (w, newton))
    released = (1 - 1 / excess).clip(0) * (moves / 0.8) ** 4
    crossed = (1 - np.sign(logits) * (logits + moves) / 2).clip(0) ** 0.5 * (np.abs(logits) > 4)
    return float((released + crossed).max()), bool(excess.max() > 1)


def _of_leaving(old: State[StoredInverse], rows: Rows) -> float:
    found, excess = _outliers(old)
    if not len(found.columns):
        return 0.0
    head, leaving = old.curvature.head, found.among(rows.x)
    held = (leaving * excess.max(1)).max(1, initial=1.0)[:, None]
    variances = old.curvature.pair_variances(rows.x)
    t = head.predictors(head.coefficients(old.mean), rows)
    leverage = head.curvatures(t).clip(1e-300) * variances
    past = old.accumulated  # the masking noise moves the logits too
    drift = variances**0.5 * (10 * past.shift + past.noise if past else 0.0)
    missed = (leverage * np.expm1(drift.clip(0, 700))).clip(0, 1)
    return float(((1 - 1 / held) * missed / np.maximum(1 - leverage - missed, 1 / held)).max())
