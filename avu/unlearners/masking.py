"""Chooses how much secret noise is needed to hide what a request leaves behind.

After a request, a stored model differs from a refit by a small residue that depends on the erased
rows. Whoever has the file and the remaining rows can work the residue out, and compare it with what
each guess at a row would leave. Noise whose every entry is about as large as the whole residue
makes those guesses look alike.

Two parts of a model take noise: the posterior, and the higher derivatives that only later requests
read. Each has a level, which is the standard deviation of the noise in each whitened entry. One
copy of the file shows only the sum of all the noise in it, so a request only raises a level to what
it needs, and often adds nothing.
"""

import math
from typing import NamedTuple

import numpy as np

from avu.core.noise import Secret
from avu.statistics.estimate import (
    FIT_ERROR,
    HEADING_NOISE,
    N_PROJECTIONS,
    AccumulatedError,
    Remainder,
)

# A request of up to so many rows is masked whole. A larger one's rows also hide one another.
FEW_ROWS = 10
# The noise in the posterior may cost so many nats, or this share of the KL that the request mends.
_AFFORDABLE, _AFFORDABLE_SHARE = 0.006, 0.05
# Below this share of the level that it needs, a residue is not hidden.
_ENOUGH = 0.3


class Need(NamedTuple):
    """How much noise a request needs in one part of a model, and what that noise costs.

    Attributes:
        residue: The likely norm of what it leaves in that part.
        cost: The error that a level of 1 causes, as a distance. For the derivatives, it is the
            error for each standard deviation that later requests move the posterior.
        limit: The highest level that the part can bear.
    """

    residue: float
    cost: float
    limit: float


class TopUp(NamedTuple):
    """The noise to add after a request.

    Attributes:
        posterior, derivatives: The standard deviation to add to each part, which may be 0.
        accumulated: The estimate of the error, with that noise counted.
        partial: Whether a part cannot bear enough noise to hide a row.
    """

    posterior: float
    derivatives: float
    accumulated: AccumulatedError
    partial: bool


def ordinary_length(n_parameters: int, n_rows: float) -> float:
    """Returns sqrt(2 d / n), a step in standard deviations that most single rows stay below.

    Noise is sized for at least this step, so that all ordinary rows get the same.
    """
    return (2 * n_parameters / n_rows) ** 0.5


def share_of_one_row(n_erased: int, largest: int) -> float:
    """Returns the share of a request's residue that has to be hidden.

    Args:
        n_erased: The number of rows in the request.
        largest: The most rows for which noise is still needed. More hide one another.

    Returns:
        1 for up to `FEW_ROWS` rows, then sqrt(FEW_ROWS / n_erased) up to `largest`, and then 0.
    """
    return min(1.0, FEW_ROWS / max(n_erased, 1)) ** 0.5 * (n_erased <= max(largest, FEW_ROWS))


def share_to_hide(accumulated: AccumulatedError, n_erased: int, size: int) -> float:
    """Returns `share_of_one_row` for a model of this size, or 0 if its estimate is infinite."""
    # To first order a request leaves only its step, and many rows hide one another in that.
    return share_of_one_row(n_erased, 3 * size) if math.isfinite(accumulated.kl) else 0.0


def affordable(cost: float, remainder: Remainder) -> float:
    """Returns the highest level of noise that the posterior can bear.

    The noise may cost 0.006 nats, or a twentieth of the KL that the step's move mends if that is
    more.

    Args:
        cost: The error that a level of 1 causes, as the square root of a KL.
        remainder: It gives the length of the step.
    """
    return max(_AFFORDABLE, _AFFORDABLE_SHARE * float(remainder.length) ** 2 / 2) ** 0.5 / cost


def passed_through(accumulated: AccumulatedError, remainder: Remainder) -> float:
    """Estimates the residue that a step leaves because it read noisy derivatives.

    An attacker sees that noise as plainly as the derivatives, and so can work out what it did to
    each guess. Earlier steps have passed through it too, and they help to hide this one.
    """
    crowd = max(float(accumulated.distance), 1.0) ** 0.5
    return float(accumulated.noise_slope * remainder.length) / crowd / 3


def top_up(
    accumulated: AccumulatedError,
    remainder: Remainder,
    posterior: Need,
    derivatives: Need,
    n_erased: int,
    secret: Secret,
) -> TopUp:
    """Chooses the noise to add after a request.

    A level starts as the first request's need times a secret factor between 1 and 2. From then on
    it only doubles, up to the part's limit. So the noise's own size says little about the rows. The
    numbers that the estimate keeps were computed from the rows too, so they are raised by secret
    amounts.

    Args:
        accumulated: The estimate of the error, with this request counted.
        remainder: What the request's series left out.
        posterior, derivatives: The noise that each of the two parts needs.
        n_erased: How many rows the request erased.
        secret: The source of the secret factors and amounts.

    Returns:
        The standard deviations that bring the noise already there up to the new levels.
    """
    needs, shares = (posterior, derivatives), secret.uniforms(6)
    levels = np.array(list(map(_raised, accumulated.levels, needs, shares)))
    of_one_row = np.array([need.residue for need in needs]) / min(n_erased, FEW_ROWS) ** 0.5
    partial = bool((levels < _ENOUGH * of_one_row).any())
    if not (levels > accumulated.levels).any():
        return TopUp(0.0, 0.0, accumulated, partial)
    added = (levels**2 - accumulated.levels**2) ** 0.5
    # The first noise also hides what the fit left. Later, earlier amounts hide a small addition.
    first = not accumulated.levels.any()
    exposed = remainder.shift * (remainder.shift > accumulated.shift / 3)
    exposed = max(exposed, first * accumulated.shift)
    width = max(levels[0], first * min(accumulated.steps, FIT_ERROR**0.5))
    accumulated = accumulated._replace(
        steps=accumulated.steps + width * shares[2],
        shift=accumulated.shift + exposed * shares[3] * 4 ** shares[5],
        gradient=accumulated.gradient + width * shares[4],
        noise=math.hypot(accumulated.noise, added[0] * posterior.cost),
        noise_slope=math.hypot(accumulated.noise_slope, added[1] * derivatives.cost),
        levels=levels,
    )
    return TopUp(added[0], added[1], accumulated, partial)


def with_secret_heading(accumulated: AccumulatedError, secret: Secret) -> AccumulatedError:
    """Adds secret noise to the estimate's record of the directions of past steps.

    That record is the `heading`. With the noise, it holds at most an eighth of a nat of information
    about one request. The sum of the steps' lengths is lowered by a secret amount too.
    """
    start = HEADING_NOISE * secret.normals(N_PROJECTIONS)
    # A shorter distance can only make the steps look more aligned, which is the safe side.
    distance = accumulated.distance - 2 * secret.uniforms(1)[0]
    return accumulated._replace(heading=accumulated.heading + start, distance=distance)


def chi_ceiling(count: float) -> float:
    """Returns a norm that `count` standard normals exceed less than once in a thousand times."""
    return count**0.5 + 2.3


def _raised(level: float, need: Need, share: float) -> float:
    if not need.residue > level:
        return level
    wanted = need.residue * 2**share
    if level:
        wanted = level * 2 ** math.ceil(math.log2(need.residue / level))
    # The limit comes from the rows as well, so it is blurred too. A small rise is not worth making.
    limit = need.limit * (1 - share / 4)
    return min(wanted, limit) if limit > 1.3 * level else level
