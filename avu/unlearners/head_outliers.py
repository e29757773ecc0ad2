"""The error of a linear head's step in the columns that hold gross outliers.

An outlier's curvature changes by a factor of e whenever its logit moves by 1, which takes only a
tiny part of a standard deviation. A series cannot see that, so such columns are judged separately.
"""

import numpy as np

from avu.core.rows import Rows
from avu.models.heads import Coefficients
from avu.statistics.inverse import StoredInverse
from avu.statistics.magnitudes import EDGES, outliers_in
from avu.statistics.state import State


def error_among_outliers(
    old: State[StoredInverse], new: State[StoredInverse], rows: Rows, newton: Coefficients
) -> tuple[float, bool]:
    """Estimates what outliers add to the error of a step, as the square root of a KL.

    There are three ways in which they do.

    - One that stays may hold its coefficient back from the tail of its loss, where the slope equals
      the curvature. It lets go when a Newton step moves its logit by 1.
    - One that stays may have no loss at all, until its coefficient changes sign.
    - One that leaves is subtracted with today's curvature, which earlier requests may have changed.

    Args:
        old, new: The states before and after the rows are subtracted, at the same point.
        rows: All of them leave, or all join.
        newton: Newton's step.

    Returns:
        The error, and whether the outliers that stay supply most of any coefficient's precision.
    """
    head, penalty, joins = old.curvature.head, old.curvature.penalty, (rows.weight < 0).any()
    if (sums := (new if joins else old).higher.magnitudes) is None:
        return 0.0, False
    columns, first, bulk = outliers_in(sums, penalty)
    if not len(columns):
        return 0.0, False
    # How many times more precision each coefficient has than its other rows could give it.
    units = 1.0 * (np.arange(len(penalty)) == columns[:, None])
    most = (penalty[columns] + bulk / 4)[:, None]
    before, after = (1 / (own.curvature.pair_variances(units) * most) for own in (old, new))

    outlying = np.arange(len(EDGES))[:, None] >= first
    count, _, squares = new.higher.magnitudes[..., columns] * outlying
    size, w = (squares / count.clip(1)).max(0)[:, None] ** 0.5, head.coefficients(old.mean)
    logits, moves = (size * (head.pairs @ part[:, columns]).T for part in (w, newton))
    released = (1 - 1 / after).clip(0) * (moves / 0.8) ** 4
    crossed = (-np.sign(logits) * (logits + moves)).clip(0) ** 0.5 * (np.abs(logits) > 4)

    leaving = (np.abs(rows.x[:, columns]) >= EDGES[first]) & ~joins
    held = (leaving * before.max(1)).max(1, initial=1.0)[:, None]
    variances = old.curvature.pair_variances(rows.x)
    leverage = head.curvatures(head.predictors(w, rows)).clip(1e-300) * variances
    past = old.accumulated  # the masking noise moves the logits too
    drift = variances**0.5 * (10 * past.shift + past.noise if past else 0.0)
    missed = (leverage * np.expm1(drift.clip(0, 700))).clip(0, 1)
    stale = (1 - 1 / held) * missed / np.maximum(1 - leverage - missed, 1 / held)
    return float((released + crossed).max() + stale.max()), bool(after.max() > 1)
