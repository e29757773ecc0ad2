"""Learning and unlearning on a grid, where the optimal deletion rule is exact.

Equation numbers are those of *Optimal information deletion and Bayes' theorem*.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import minimize_scalar
from scipy.special import logsumexp

from avu.core.errors import InputError
from avu.tables.table import check_limit

Values: TypeAlias = NDArray[np.float64]
# An array shaped like the grid, or a function of one coordinate array for each axis.
OnGrid: TypeAlias = ArrayLike | Callable[..., ArrayLike]
_MAX_CELLS = 10**7


@dataclass(frozen=True, eq=False)
class Grid:
    """A probability distribution on the points of a grid. Build one with `Grid.over`.

    A density, a loss or any other function of the parameters is given as an array shaped like the
    grid, or as a callable that takes one array of coordinates for each axis. For Bayes' rule, the
    loss is -log p(rows | parameters).

    Attributes:
        axes: The points along each parameter.
        log_mass: The normalised log probability of each point.
    """

    axes: tuple[Values, ...]
    log_mass: Values

    @classmethod
    def over(cls, axes: Sequence[ArrayLike], log_density: OnGrid) -> "Grid":
        """Builds a distribution from a log density.

        Args:
            axes: One array of points for each parameter. Each should be evenly spaced, since every
                point counts for the same volume.
            log_density: It need not be normalised.

        Raises:
            InputError: If the axes are not one-dimensional or make over 10^7 points, or the density
                has the wrong shape, holds a NaN or cannot be normalised.
        """
        lines = tuple(np.asarray(axis, np.float64) for axis in axes)
        if not lines or any(line.ndim != 1 or not line.size for line in lines):
            raise InputError("axes must be a list with one array of points for each parameter")
        shape = [line.size for line in lines]
        check_limit(int(np.prod(shape, dtype=float)), _MAX_CELLS, "grid points", "use fewer")
        flat = cls(lines, np.zeros(shape))
        return flat._with(flat._values(log_density))

    @property
    def mass(self) -> Values:
        """The probability of each point."""
        return np.exp(self.log_mass)

    def expectation(self, function: OnGrid) -> float:
        """Returns the mean of a function of the parameters, over the points that have mass."""
        present = self.log_mass > -np.inf
        return float(self.mass[present] @ self._values(function)[present])

    def learn(self, loss: OnGrid, temperature: float = 1.0, alpha: float = 1.0) -> "Grid":
        """Updates this distribution p with a loss, by a generalised Bayes' rule.

            argmin_q  temperature E_q loss + D_alpha(q || p)

        At alpha = 1 the result is proportional to p exp(-temperature loss). For any other alpha it
        is found by a search over one number.

        Args:
            loss: The loss of the rows to learn, summed over them.
            temperature: The weight of the loss. At 1, a log loss gives Bayes' rule.
            alpha: The order of the Renyi divergence, which at 1 is the KL.

        Returns:
            The posterior q.

        Raises:
            InputError: If alpha is not positive and finite, the loss has the wrong shape or holds a
                NaN, or the result cannot be normalised.
        """
        if not 0 < alpha < np.inf:
            raise InputError(f"alpha must be a positive number, not {alpha!r}")
        energy = np.where(self.log_mass > -np.inf, temperature * self._values(loss), np.inf)
        if alpha == 1:
            return self._with(self.log_mass - energy)
        excess = energy - energy.min()

        def candidate(log_level: float) -> Grid:
            # At the minimum, (q / self)^(alpha - 1) is an affine function of the loss.
            base = np.exp(log_level) + np.sign(1 - alpha) * excess
            with np.errstate(divide="ignore"):
                return self._with(self.log_mass + np.log(base.clip(0)) / (alpha - 1))

        def objective(log_level: float) -> float:
            q = candidate(log_level)
            return q.expectation(excess) + q.divergence(self, alpha)

        # The objective need not be convex, so a scan comes first.
        best = min(np.arange(-300.0, 30.0, 0.5), key=objective)
        bounds = best - 0.5, best + 0.5
        return candidate(minimize_scalar(objective, bounds=bounds, options={"xatol": 1e-9}).x)

    def unlearn(self, loss: OnGrid, temperature: float = 1.0, alpha: float = 1.0) -> "Grid":
        """Takes rows out of this posterior, by `learn` with their loss negated.

        That is equation (8). At alpha = 1 it gives the optimal deletion rule of equation (6), q(W)
        proportional to p(W | D) / p(D_e | W), which equals retraining.

        Args:
            loss: The loss of the erased rows D_e, summed over them.
            temperature, alpha: Those that the rows were learnt with.

        Returns:
            The unlearned distribution q.
        """
        return self.learn(loss, -temperature, alpha)

    def log_predictive(self, loss: OnGrid, temperature: float = 1.0) -> float:
        """Returns the log density of the erased rows given the others, by equation (14).

            log p(D_e | D_r) = -log E[1 / p(D_e | W)]

        The mean is over this distribution, which must be the posterior p(W | D) of all the rows.

        Args:
            loss, temperature: Their product is -log p(D_e | W).
        """
        present = self.log_mass > -np.inf
        return -float(logsumexp(self.log_mass[present] + temperature * self._values(loss)[present]))

    def information_loss(self, q: "Grid", loss: OnGrid, temperature: float = 1.0) -> float:
        """Returns the information that a deletion loses, in nats, by equation (5).

            Delta[q] = E_q log p(D_e | W) + KL(q || p(W | D)) - log p(D_e | D_r)

        This distribution must be p(W | D). The result equals KL(q || p(W | D_r)), so it is zero
        only for the optimal rule.

        Args:
            q: The unlearned distribution to judge.
            loss, temperature: Their product is -log p(D_e | W).
        """
        eubo = q.divergence(self) - temperature * q.expectation(loss)
        return eubo - self.log_predictive(loss, temperature)

    def divergence(self, other: "Grid", alpha: float = 1.0) -> float:
        """Returns the Renyi divergence from this distribution q to another one p, in nats.

            D_alpha(q || p) = log(sum q^alpha p^(1 - alpha)) / (alpha - 1)

        Args:
            other: p, on the same grid.
            alpha: The order. At 1 the result is KL(q || p).

        Raises:
            InputError: If the two grids differ in shape.
        """
        if self.log_mass.shape != other.log_mass.shape:
            raise InputError("the two distributions are on different grids")
        present = self.log_mass > -np.inf
        own, ratio = self.log_mass[present], self.log_mass[present] - other.log_mass[present]
        if alpha == 1:
            return np.inf if np.isinf(ratio).any() else float(np.exp(own) @ ratio)
        return float(logsumexp(own + (alpha - 1) * ratio) / (alpha - 1))

    def _values(self, values: OnGrid) -> Values:
        if callable(values):
            values = values(*np.meshgrid(*self.axes, indexing="ij"))
        array = np.asarray(values, np.float64)
        if array.shape not in ((), self.log_mass.shape) or np.isnan(array).any():
            raise InputError(
                f"values on this grid must have shape {self.log_mass.shape}, and no NaN"
            )
        return np.broadcast_to(array, self.log_mass.shape)

    def _with(self, log_density: Values) -> "Grid":
        if not np.isfinite(total := logsumexp(log_density)):
            raise InputError("the density is zero everywhere on the grid, or infinite somewhere")
        return Grid(self.axes, log_density - total)
