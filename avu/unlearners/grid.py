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
    """A distribution on the points of a grid. Get one from `Grid.over`.

    A loss is any function of the parameters. For Bayes' rule it is -log p(rows | parameters).
    """

    axes: tuple[Values, ...]
    log_mass: Values

    @classmethod
    def over(cls, axes: Sequence[ArrayLike], log_density: OnGrid) -> "Grid":
        """The density need not be normalised. Each axis should be evenly spaced."""
        lines = tuple(np.asarray(axis, np.float64) for axis in axes)
        if not lines or any(line.ndim != 1 or not line.size for line in lines):
            raise InputError("axes must be a list with one array of points for each parameter")
        shape = [line.size for line in lines]
        check_limit(int(np.prod(shape, dtype=float)), _MAX_CELLS, "grid points", "use fewer")
        flat = cls(lines, np.zeros(shape))
        return flat._with(flat._values(log_density))

    @property
    def mass(self) -> Values:
        return np.exp(self.log_mass)

    def expectation(self, function: OnGrid) -> float:
        present = self.log_mass > -np.inf
        return float(self.mass[present] @ self._values(function)[present])

    def learn(self, loss: OnGrid, temperature: float = 1.0, alpha: float = 1.0) -> "Grid":
        """argmin_q temperature E_q loss + D_alpha(q || self), with Renyi's divergence.

        At alpha = 1 that is the KL, and the result is self times exp(-temperature loss).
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
        """Equation (8): `learn` with the loss negated. At alpha = 1 it is the optimal rule (6)."""
        return self.learn(loss, -temperature, alpha)

    def log_predictive(self, loss: OnGrid, temperature: float = 1.0) -> float:
        """Equation (14): log p(D_e | D_r) = -log E[1 / p(D_e | W)], where self is p(W | D)."""
        present = self.log_mass > -np.inf
        return -float(logsumexp(self.log_mass[present] + temperature * self._values(loss)[present]))

    def information_loss(self, q: "Grid", loss: OnGrid, temperature: float = 1.0) -> float:
        """Equation (5): Delta[q] = E_q log p(D_e | W) + KL(q || self) - log p(D_e | D_r)."""
        eubo = q.divergence(self) - temperature * q.expectation(loss)
        return eubo - self.log_predictive(loss, temperature)

    def divergence(self, other: "Grid", alpha: float = 1.0) -> float:
        """log sum q^alpha p^(1 - alpha) / (alpha - 1) for q = self, and KL(q || p) at alpha = 1."""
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
