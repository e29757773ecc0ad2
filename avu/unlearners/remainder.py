"""The size of what a closed form's Taylor series leaves out, worked out from the request itself.

Everything is in whitened coordinates, where the Newton step's covariance is the identity. The step
moves the mean by u and the covariance by D. Errors are distances, whose squares are nats. The
constants were chosen on simulated hard requests, with other seeds than the benchmark's.
"""

import functools
import json
from typing import Any

import numpy as np

from avu.core.archive import SHIPPED
from avu.core.arrays import Scalar, norm, tiny, widest_float
from avu.core.compilation import array_namespace, larger, smaller, within
from avu.core.linalg import eigenvalues, solve
from avu.statistics.estimate import Remainder
from avu.statistics.sketch import OpenSketch
from avu.unlearners.expansion import Expansion, matrix_exponential

CALIBRATION = SHIPPED / "calibration.json"


@functools.cache
def margins() -> dict[str, float]:
    """For each model and rung that was calibrated, what the network's guess is multiplied by."""
    return json.loads(CALIBRATION.read_text(encoding="utf-8"))


def guessed_kl(margin: float, log_guess: Any) -> Any:
    """The network's own guess at its error, with its margin."""
    return margin * array_namespace().exp(smaller(log_guess, 50.0))


def network_error(guess: Any, closed_form_error: Any, in_range: Any) -> Any:
    """The error of a network's step.

    The network's guess is sharp where the request is like those of its training. But the guess
    cannot be the only safeguard, so a share of the closed form's error always counts too.

    Args:
        guess: From `guessed_kl`.
        closed_form_error: The size of the series' remainder.
        in_range: Whether the network was trained on such a table and so many rows.
    """
    share = array_namespace().where(in_range, 0.02, 0.3)
    return (2.5 * guess + (share * closed_form_error) ** 2) ** 0.5


def after_cubic(
    length: Any,
    dof: Any,
    loss: Any,
    fourth: Any,
    along: Any,
    against: Any,
    squared: Any,
    crossed: Any,
) -> Remainder:
    """The remainder of a cubic step, which is mostly the fourth derivative's Q[u u' + D].

    Q is not stored, but its trace F is, and tr Q[B] = tr(F B). In a direction that few rows hold,
    that trace is all of Q. In an ordinary one it is spread over all the parameters.

    Args:
        length: |u|.
        dof: The effective number of parameters.
        loss: The old precision over the new one, at worst. F was taken under the old, narrower
            posterior, and is too small by up to that much.
        fourth: The norm of F.
        along: |F u|.
        against: The norm of F D.
        squared: The norm of T[u]^2, which stands in where the rows' parts of F cancel.
        crossed: The norm of T[u] times that of D, which stands for the fifth derivative.

    Returns:
        The remainder, with nothing `missing`.
    """
    dof = larger(dof, 1.0)
    concentration = along / (length * fourth + tiny())
    of_fourth = (along * length / dof**0.5 + against) * (1 + smaller(loss, 4.0))
    in_precision = of_fourth + squared + 0.1 * crossed
    in_third = along * (3 / (dof + 2) + concentration**2) ** 0.5 + squared / (length + tiny())
    shift = (along * length * concentration**2 + 4 * squared) ** 0.5
    size = 1.5 * in_precision * ((1 + length**2 / 9) * (1 + shift**2)) ** 0.5
    return Remainder(
        size=size,
        expected=size / 10,
        length=length,
        shift=shift,
        from_shift=shift / 35,
        from_error=length / (1 + 2 * length),
        from_staleness=1.1,
        staleness=in_third + against / 2,
        softness=in_third / (length + tiny()),
        order=2.6,
    )


def after_newton(
    length: Any, felt: Any, widening: Any, softness: Any, sampled: Any, focus: Any = 1.0
) -> Remainder:
    """The remainder of a Newton step, which is the change in the remaining rows' curvature.

    Args:
        length: |u|.
        felt: The part of that in directions which the remaining rows read.
        widening: The trace of D in those directions.
        softness: The effective number of parameters over the rows' total curvature, under a root.
            A step of length 1 changes the whitened precision by about that much.
        sampled: The relative change in the erased rows' own curvature over the step. They show
            what happens to any rows that are like them, and that a quadratic loss has no remainder.
        focus: The share of the squared change in the precision that lies along the step.

    Returns:
        The remainder, with nothing `missing`.
    """
    softness = softness * smaller(1.0, 1e5 * sampled)
    general = softness * (felt**2 + widening**2) ** 0.5
    alike = smaller(sampled, 1.0) * felt / (length + tiny())
    shift = (general + alike) / 2
    size = 0.35 * (general * (1 + focus * felt**2 / 2) ** 0.5 + alike * (1 + felt**2 / 2) ** 0.5)
    return Remainder(
        size=size,
        expected=size / 4,
        length=length,
        shift=shift,
        from_shift=shift / 10,
        from_error=felt / (2 + felt),
        from_staleness=2.5,
        softness=softness / 4,
        order=2.0,
    )


def lost_to_rounding(condition: Any, length: Any, third: Any = 0.0) -> Any:
    """The error from subtracting nearly equal derivatives, as when an outlier leaves.

    Args:
        condition: How many times larger the old precision is than the new one, at worst.
        length: |u|.
        third: The size of the third derivative that was subtracted, under the old posterior.
    """
    unit = 4 * np.finfo(widest_float()).eps
    return unit * condition * (1 + length) * (1 + third * condition**0.5 * (1 + length))


def remainder_of(expansion: Expansion) -> Remainder:
    """Gives the remainder of the best closed form that the statistic allows.

    Args:
        expansion: The series of a request.

    Returns:
        That of the cubic step if T(D) holds a third derivative, and else that of the Newton step.
    """
    share = expansion.data_share
    dof = abs(share.trace())
    variances = (expansion.whitener**2).sum(0)
    condition = array_namespace().abs(expansion.old_precision.diagonal()) @ variances
    if expansion.state.higher is None:
        found = _of_newton_step(expansion, dof)
        return found._replace(missing=found.missing + lost_to_rounding(condition, found.length))
    step, change = expansion.cubic
    widening = expansion.widening + matrix_exponential(-change) - expansion.identity
    # Where no row reads a direction, only the prior changes there, and that change is exact.
    squared_share = share @ share
    read = solve(squared_share + 1e-4 * expansion.identity, squared_share)
    lost = expansion.whiten(expansion.old_precision) - expansion.identity
    loss, widening = 1 + norm(lost @ lost) ** 0.5, read @ widening @ read
    fourth = expansion.whiten(expansion.retained.fourth_trace)
    of_fourth = norm(fourth), norm(fourth @ step), norm(fourth @ widening)
    of_third = norm(change @ change), norm(change) * norm(widening)
    found = after_cubic(norm(step), dof, loss, *of_fourth, *of_third)
    # Those norms allow for one direction that few rows hold. Errors that are spread over many
    # directions mostly cancel, and such a direction then shows in where the step loses precision.
    n_directions, narrow = larger(smaller(dof, expansion.n_erased), 1.0), widening @ step
    spread = within(24 / n_directions, 0.1, 1.0)
    size = _where_spread(found.size, spread, 2 * norm(change @ narrow))
    # In a funnel F is so large that a small widening changes the precision by as much again, and
    # the network has not learnt to follow that.
    funnel = within((eigenvalues(fourth).max() - 1.4) / 0.6, 0.0, 1.0)
    found = found._replace(size=size, beyond_network=1.2 * funnel * of_fourth[2])
    if not expansion.state.smoothing:
        # Derivatives at a point have no F, so Q is taken to be that of well-spread rows.
        squared = (found.length * _softness(expansion)) ** 2
        found = found._replace(size=found.size + squared * (found.length + dof**0.5) / 2)
    # A correction that cancels most of a long Newton step shows a series that does not converge.
    cancelled = larger(norm(expansion.newton_step) - 2 * found.length, 0.0)
    unseen = cancelled**2 / (1 + cancelled)
    # Outliers that stay show in a third derivative that the step changes a great deal.
    staying = smaller(found.softness / 0.3, 1.0) ** 4
    if expansion.model.saturates:
        # They can then go any distance from a smooth start. It is enough that the change is far
        # more than ordinary rows would give, in a direction that has no help from the prior.
        few = within(found.softness**0.5 / (_softness(expansion) + tiny()) - 2.5, 0.0, 1.0)
        unheld = within(100 * _felt(expansion) / norm(expansion.newton_step) - 98.5, 0.0, 1.0)
        staying = larger(staying, few * unheld / 2)
    unseen += staying * _released(expansion, dof)
    if isinstance(expansion.higher, OpenSketch):
        # What a sketch leaves out of T is taken to be as large, entry for entry, as what it keeps.
        coverage = expansion.state.higher.coverage
        outside = norm(change) * ((1 - coverage) / (coverage + 0.2) * (1 + step @ step / 2)) ** 0.5
        # But a rare category outside the slices has a T of its own. The step then lacks that T, as
        # Newton's does, and has an unrelated one in its place.
        guessed = expansion.higher.guessed_share(step @ expansion.whitener)
        newton = _of_newton_step(expansion, dof)
        left_out = larger(outside / 2, 0.6 * guessed * (newton.size + newton.missing))
        unseen += _where_spread(left_out, larger(spread, 0.2), 0.4 * norm(narrow))
        found = found._replace(
            shift=larger(found.shift, 2**0.5 * guessed * newton.shift),
            from_shift=larger(found.from_shift, 2**0.5 * guessed * newton.from_shift),
            order=found.order + guessed * (newton.order - found.order),
        )
    assert expansion.erased_higher is not None
    trace = expansion.erased_higher.against(expansion.old_covariance)
    third = (abs(trace @ expansion.old_covariance @ trace) + 1e-8) ** 0.5
    return found._replace(missing=lost_to_rounding(condition, found.length, third) + unseen)


def _where_spread(whole: Scalar, share: Scalar, concentrated: Scalar) -> Scalar:
    """Keeps a share of an error and the part that lies in few directions, up to the whole of it."""
    return smaller(whole, ((share * whole) ** 2 + concentrated**2) ** 0.5)


def _of_newton_step(expansion: Expansion, dof: Scalar) -> Remainder:
    share, step, curved = expansion.data_share, expansion.newton_step, not expansion.model.quadratic
    before, widening = expansion.whiten(expansion.erased.hessian), share @ expansion.widening
    sampled = curved * norm(expansion.erased_moments_at(step, expansion.widening)[1] - before)
    length, felt = norm(step), _felt(expansion)
    # Past a few parameters, the rows' changes of curvature point different ways and partly cancel.
    focus, softness = smaller(1.0, 8 / (dof + tiny())), dof**0.5 * _softness(expansion)
    softness *= smaller(1.0, focus + softness**2 / 2) ** 0.5
    widest = smaller(widening.trace(), 1.5 * norm(widening))
    found = after_newton(length, felt, widest, softness, sampled / norm(before), focus)
    # One part does not cancel. Every row's predictor moves and widens, which on average pulls the
    # intercept or the scale one way, by T[u u' + D] / 2.
    spread = _softness(expansion) * (felt**2 + abs(widening.trace()))
    found = found._replace(size=found.size + 1.3 * (1 - focus) * _lopsided(expansion) * spread)
    # An outlier's predictor is loosely held. That is so wherever rows hold little precision each,
    # and otherwise it shows in a curvature at the mean that is far from its average.
    point = expansion.origin, 0 * expansion.old_covariance
    at_mean = expansion.whiten(expansion.model.moments(*point, expansion.request.rows).hessian)
    loose = (expansion.state.n_rows * _softness(expansion) ** 2 / 4) ** 2
    apart = curved * smaller(norm(at_mean - before) / norm(before), 1.0)
    # If it has none at the mean it is a wall that the posterior leans on, wherever the step points.
    wall = apart**8 * smaller(norm(widening), 1.0)
    return found._replace(
        missing=smaller(1.0, loose + 10 * apart) * _released(expansion, dof) + wall
    )


def _lopsided(expansion: Expansion) -> Scalar | float:
    """How nearly all the rows' curvatures change the same way with the intercept, from 0 to 1.

    Under a likelihood that saturates they do so only if one class is rare, as the erased rows show.
    """
    model, origin, spread = expansion.model, expansion.origin, expansion.old_covariance
    if not model.saturates:
        return 1.0
    means = (origin + shift * expansion.identity[0] for shift in (-0.25, 0.25))
    low, high = (
        model.moments(mean, spread, expansion.request.rows).hessian[0, 0] for mean in means
    )
    return smaller(4 * abs(high - low) / (abs(high + low) + tiny()), 1.0)


def _released(expansion: Expansion, dof: Scalar) -> Scalar:
    """The error if the request takes one of a few outliers that held a direction together.

    With no help from the prior, those that stay may then push the posterior any distance. The sign
    of such a request is that its step points where it removes an unusual share of the precision.
    """
    step = expansion.newton_step
    length, felt = norm(step), _felt(expansion)
    usual = 2.5 * (dof + expansion.n_erased) / expansion.state.n_rows
    unusual = larger(step @ expansion.widening @ step / length**2 - usual, 0.0)
    return 6 * unusual * (felt / length) ** 8 * smaller(felt, 1.0)


def _felt(expansion: Expansion) -> Scalar:
    """The length of the Newton step in the directions that the remaining rows read."""
    step = expansion.newton_step
    return (abs(step @ expansion.data_share @ step) + tiny() ** 2) ** 0.5


def _softness(expansion: Expansion) -> Scalar:
    """How far a step of length 1 can move all the predictors together. It is 0 for a quadratic."""
    model = expansion.model
    # A softmax's intercepts count singly, since only the differences between two of them matter.
    mass = model.anchors(expansion.request.rows.x.shape[1]) @ expansion.precision.diagonal()
    return (not model.quadratic) * (min(model.n_outputs, 2) / mass) ** 0.5
