"""A closed-form correction to a linear head's Newton step, and the size of what it leaves out.

The step v leaves the retained rows a gradient of about T[v, v] / 2, where T is their third
derivative. The stored traces of T give that on average.
"""

import numpy as np

from avu.models.heads import ClassifierHead, Coefficients, Head, Penalty, PerPair
from avu.statistics.estimate import Remainder
from avu.statistics.traces import ThirdOrderTraces

_TINY = 1e-100
# Added to the sizes, so that a pair of classes that no row confuses has harmless ratios.
_FLOOR = 1e-3


def cubic_correction(
    head: Head,
    traces: ThirdOrderTraces,
    gradient: Coefficients,
    step: Coefficients,
    penalty: Penalty,
) -> Coefficients:
    """Estimates -T[v, v] / 2, which cancels the gradient that is left after a Newton step v.

    Let H_j be the part of the rows' Hessian that comes from the pair of classes j, and m_j that
    pair's trace T_j[S] divided by tr(H_j S). Then the result is

        u = -sum_j [(v' H_j v) m_j / 2 + (m_j . v) H_j v].

    H_j is not stored. The pairs' Hessians are taken to have one shape, and then H_j v follows from
    P v, which is the erased rows' gradient.

    Args:
        head: The loss.
        traces: The sums over the rows that stay.
        gradient: The erased rows' gradient g.
        step: Newton's step, v = S g.
        penalty: The prior's part of P.

    Returns:
        The correction u, with which the step is S (g + u). It is of second order in the request.
    """
    pairs, (mass, dof) = head.pairs, traces.sizes[:2].clip(0) + _FLOOR
    whole, moves = (gradient * step).sum() + _TINY, pairs @ step
    from_rows = gradient - penalty * step
    shaped = mass[:, None] * pairs @ np.linalg.solve((pairs.T * mass) @ pairs, from_rows)
    energy = np.abs(np.vecdot(moves, shaped)) + 1e-9 * whole
    mean_trace = (traces.trace.T / dof).T
    along = np.tensordot(mean_trace, step, 2)
    return -np.tensordot(energy, mean_trace, 1) / 2 - pairs.T @ (along[:, None] * shaped)


def head_remainder(
    head: Head,
    traces: ThirdOrderTraces,
    length: float,
    changes: PerPair,
    variances: PerPair,
    penalty: Penalty,
    through_sparse: float,
    from_rows: float,
) -> Remainder:
    """Estimates the error of the closed form, which is what T[v, v] has beyond its average.

    The step moves the retained rows' logits in two ways. All of them move a little, and the stored
    sums say how much. Those of a row that shares a rare column with an erased row move as far as
    that row's do. Such an erased row has an unusually large variance, though unlike an outlier's it
    is no larger than the prior allows.

    Args:
        head: The loss.
        traces: The sums over the rows that stay.
        length: The length of the step, in standard deviations.
        changes: How far the step moves each erased row's differences of logits.
        variances: The variances of those differences once the rows have left.
        penalty: The prior's precisions.
        through_sparse: The most that one column which is mostly zero, such as a category's, adds to
            a change. Every row of that category moves as far.
        from_rows: The rows' share of the precision along the step. The prior's never goes stale.

    Returns:
        The remainder. Its `missing` is 0, and the caller adds what rounding has lost.
    """
    mass, dof, peaks = traces.sizes.clip(0).sum(1) + _FLOOR
    typical, of_prior = dof / mass, 2 / penalty[1:].min(initial=np.inf) + _TINY
    rare = (1 - typical / (variances + _TINY)).clip(0) ** 2
    shared = rare / (1 + (variances / (4 * (of_prior + typical))) ** 2)
    local = float(np.abs(shared * changes).max(initial=0))
    softness = 0.6 * ((peaks + 1) / mass) ** 0.5
    general, common = length * softness, length / mass**0.5
    size = length * (length * (peaks / (dof * mass)) ** 0.5 + common**2 + local / 4)
    from_shift, staleness = length / 10, float(np.hypot(general, local / 3))
    if isinstance(head, ClassifierHead):
        # The loss turns linear a few units from its bend, where the series would go on growing.
        size /= (1 + 4 * size) ** 0.5
    else:
        # A count's curvature is its rate, which has no ceiling, and a few rows may hold most of it.
        size += length * (0.4 * through_sparse + 0.25 * float(np.abs(changes).max(initial=0)))
        from_shift, staleness, softness = (length / 3, 2.5 * staleness, 2.5 * softness)
    expected = size / (5 if isinstance(head, ClassifierHead) else 2)
    shift = (common + max(local / 2, 3 * through_sparse)) * from_rows**1.5
    feedback = from_shift, 0.15 * shift, 0.8
    return Remainder(size, 0.0, expected, length, shift, *feedback, staleness, softness)
