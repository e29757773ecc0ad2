"""An upper estimate of the KL that has built up since the last full fit, without the retained rows.

It is an estimate, not a bound, and docs/method.md derives it. Errors are held as distances, whose
squares are nats, because that is how they add. The constants were chosen on simulated hard
requests, with other seeds than the benchmark's.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from avu.core.arrays import Matrix, Vector, norm, widest_float
from avu.core.compilation import array_namespace, larger, smaller, within
from avu.core.gaussian import Gaussian
from avu.core.linalg import cholesky, eigenvalues, inverse_of_lower

# A float64 fit is only this close to its own optimum: on ill-conditioned tables rounding stops it.
FIT_ERROR = 1e-10
# The heading's size, and the standard deviation of the noise that a stored model adds to it.
N_PROJECTIONS, HEADING_NOISE = 8, 2.0


def fit_error() -> float:
    """Gives `FIT_ERROR` for the present precision. In float32 it is a negligible KL."""
    return FIT_ERROR if widest_float() == np.float64 else 1e-4


class Remainder(NamedTuple):
    """What a request does that the series cannot follow.

    Attributes:
        size: An upper estimate of the closed form's error, from the series' next terms.
        missing: The error that no correction can remove, because rounding or a sketch has lost it.
        expected: The likely error of the result, which is well below its upper estimate.
        length: |u|, in standard deviations.
        shift: How far the request moves the predictors of the rows that stay, in units in which
            their curvature changes by its own size.
        from_shift: The error that this step makes for each unit of earlier shift.
        from_error: The error that it makes in the mean for each unit of earlier error.
        from_staleness: The same for each unit of squared shift, in a step of length 1.
        staleness: The change in the highest stored derivative that the update cannot make.
        softness: The part of that which comes with the step, over the step's length.
        order: The power of a stream's alignment with which its error grows. A better update needs
            steps that are more nearly alike before it goes wrong.
        beyond_network: The part of `size` that the shipped network is not trusted to remove.
    """

    size: Any = 0.0
    missing: Any = 0.0
    expected: Any = 0.0
    length: Any = 0.0
    shift: Any = 0.0
    from_shift: Any = 0.0
    from_error: Any = 0.0
    from_staleness: Any = 0.0
    staleness: Any = 0.0
    softness: Any = 0.0
    order: Any = 1.0
    beyond_network: Any = 0.0


class Movement(NamedTuple):
    """What a request did to the precision, which decides how much earlier errors now count.

    Attributes:
        step: The mean's move, whitened by the new precision.
        thinning: The old number of rows over the new one.
        losses: The old precision over the new one: at least, as a root mean square, and at most.
        drain: By how much more the log determinant fell than the loss of rows explains. Over
            unrelated rows it cancels, and over those of one category it adds up.
        n_rows: How many rows stay.
    """

    step: Vector
    thinning: Any
    losses: tuple[Any, Any, Any]
    drain: Any
    n_rows: Any

    @classmethod
    def of(cls, step: Vector, losses: Vector, dof: Any, n_before: Any, n_after: Any) -> "Movement":
        """From the ratios of the old precision to the new one. Those that are left out are 1."""
        xp, thinning = array_namespace(), n_before / n_after
        drain = xp.log(xp.maximum(losses, 1e-30)).sum() - dof * xp.log(thinning)
        typical = (1 + (losses**2 - 1).sum() / step.size) ** 0.5
        extremes = losses.min(initial=1.0), typical, losses.max(initial=1.0)
        return cls(step, thinning, extremes, drain, n_after)

    @classmethod
    def between(
        cls, old: Gaussian, new: Gaussian, prior: Matrix, n_before: Any, n_after: Any
    ) -> "Movement":
        """From two posteriors in the same coordinates, and the new prior's precision."""
        factor = cholesky(new.precision)
        whitener = inverse_of_lower(factor)
        losses = eigenvalues(whitener @ old.precision @ whitener.T)
        from_prior = array_namespace().vdot(whitener @ prior, whitener)
        step = (new.mean - old.mean) @ factor
        return cls.of(step, losses, len(factor) - from_prior, n_before, n_after)

    @property
    def growth(self) -> Any:
        """How many times more an earlier error counts, now that less precision holds it down.

        A large request shows that in its worst direction, and a stream of small ones in its drain.
        """
        xp, worst = array_namespace(), self.losses[2]
        drained = self.thinning * xp.exp(0.8 * within(self.drain, -0.05, xp.log(worst)))
        return larger(drained, 1 + (worst - 1) ** 2 / worst)

    @property
    def rarity(self) -> Any:
        """From 0 to 1: how far one direction lost more precision than ordinary rows would take."""
        size = self.step.size
        usual = 1.5 * max(size / 10, 1) ** 0.4 * (size / self.n_rows + abs(self.thinning - 1))
        excess = (self.losses[2] - 1 - usual) / larger(usual / 2, 0.03)
        return within(excess, 0.0, 1.0)

    @property
    def coherence(self) -> Any:
        """From 0 to 1: how much further the request went than so many unrelated rows would go.

        One row says nothing by this measure, since an ordinary one often goes twice as far.
        """
        count = abs(self.thinning - 1) * self.n_rows
        usual = larger(count, 1.0) * self.step.size / self.n_rows
        return within(self.step @ self.step / usual - 1.5, 0.0, 1.0) * (count > 1.5)


class AccumulatedError(NamedTuple):
    """The error that has built up since the last full fit.

    A row is subtracted at today's posterior, but the statistic took it in at an earlier one. So the
    stored derivatives go stale as the predictors move, and each later step pays for that. Steps
    that point the same way go much further than unrelated ones. No earlier posterior is kept to
    measure that from, since it would give the erased rows away. The heading stands in for it.

    Attributes:
        steps: The steps' own errors, and what stale derivatives have added to the precision.
        shift: The net shift of the predictors, which is how stale the derivatives are.
        gradient: What an error in the precision has added to the mean, as the mean moved on.
        noise: The error from the noise that masks erased rows.
        noise_slope: What the noise in the derivatives adds for each standard deviation of a move.
        levels: The least noise that the posterior and the derivatives hold, in every direction.
        distance: The sum of the steps' lengths, each at most 1.
        heading: The sum of a few random projections of each step, scaled to that length.
    """

    steps: Any
    shift: Any
    gradient: Any
    noise: Any
    noise_slope: Any
    levels: Vector
    distance: Any
    heading: Vector

    @classmethod
    def of_fit(cls, kl: Any) -> "AccumulatedError":
        """For a fit that is about so many nats from its optimum. An outlier can magnify that."""
        xp = array_namespace()
        zero, error = xp.zeros(()), 2 * kl**0.5 + 16 * xp.finfo(widest_float()).eps
        return cls(error + zero, zero, zero, zero, zero, xp.zeros(2), zero, xp.zeros(N_PROJECTIONS))

    def after(self, error: Any, remainder: Remainder, movement: Movement) -> "AccumulatedError":
        """With one more request.

        Args:
            error: That of the request by itself, had it been the first.
            remainder: What it did that the series cannot follow.
            movement: What it did to the posterior.
        """
        xp, step, growth = array_namespace(), movement.step, movement.growth
        (least, typical, worst), length = movement.losses, norm(step)
        # A typical row's step has the length 1 here, and no request counts for more.
        counted = smaller(1.0, (movement.n_rows / step.size) ** 0.5 * length)
        projected = step @ _projections(step.size).copy()
        direction = projected / norm(projected)
        heading, distance = self.heading + counted * direction, self.distance + counted
        net = larger(norm(heading), HEADING_NOISE * N_PROJECTIONS**0.5)
        alignment = net / larger(distance, net)
        # Unrelated steps and the heading's own noise reach up to here, and what is below is chance.
        chance = 1.2 * (HEADING_NOISE**2 * N_PROJECTIONS + abs(distance)) ** 0.5
        real = smaller(1.0, larger(net / chance, alignment)) ** 8
        # Unrelated requests can hide a run of related ones from that average, but not from this
        # count of the earlier steps that went the same way. A small category goes before it counts.
        alike = abs(self.heading @ direction)
        scatter = larger(HEADING_NOISE**2, distance / N_PROJECTIONS) ** 0.5
        repeated = within((alike / scatter - 2.6) / 0.8, 0.0, 1.0) ** 2
        # The heading's noise may hide such a run too, so three signs come from the request alone.
        far = within((remainder.shift - 0.1) / 0.1, 0.0, 1.0)
        coherent = movement.coherence * within((remainder.shift - 0.03) / 0.02, 0.0, 1.0)
        aligned = larger(larger(0.3 * repeated, movement.rarity), larger(far, coherent))
        aligned = larger(aligned, real * alignment**remainder.order)

        shift, steps = remainder.shift * aligned, growth * self.steps
        stale = larger(growth * self.shift, 3.3 * repeated * alike * remainder.shift)
        noise, slope = typical * self.noise, typical**1.5 * self.noise_slope
        from_noise = 0.8 * slope * length * alignment**2
        # Stale derivatives are off by about the square of the shift, until they are wholly wrong.
        from_stale = stale**2 / (1 + 6 * stale**2) * length * remainder.from_staleness
        from_error = ((steps + noise / 11) * remainder.from_error + from_stale) * aligned
        # An outlier takes nearly all the precision of a direction with it. This share of what seems
        # to stay may be an earlier error, however small, and the step is then too short by as much.
        spurious = self.steps * larger(worst - 100, 0.0)
        from_spurious = spurious * (length + spurious) / larger(1 - spurious, 1e-3)
        # In many dimensions, the errors of unrelated steps are nearly at right angles.
        cosine = larger(aligned, min(10 / step.size, 1.0))
        together = (steps**2 + 2 * cosine * steps * error + error**2) ** 0.5
        return AccumulatedError(
            steps=together + from_spurious + stale * remainder.from_shift * aligned,
            shift=stale * (1 + shift / 4) + shift,
            gradient=growth**0.5 * self.gradient + from_error,
            noise=noise + from_noise,
            noise_slope=slope,
            levels=self.levels * xp.where(movement.thinning < 1, least**1.5, 1.0),
            distance=distance,
            heading=heading,
        )

    def plus(self, kl: Any) -> "AccumulatedError":
        """With a further error that did not come from the series, such as that of moved draws."""
        return self._replace(noise=(self.noise**2 + kl) ** 0.5)

    @property
    def kl(self) -> Any:
        """In nats. A NaN counts as infinite."""
        total = FIT_ERROR + self.steps**2 + self.gradient**2 + self.noise**2
        return array_namespace().where(total >= 0, total, np.inf)


@functools.cache
def _projections(size: int) -> np.ndarray:
    """Stored headings depend on them, and this generator is frozen. Traced code needs a copy."""
    return np.random.RandomState(0).standard_normal((size, N_PROJECTIONS))
