"""Newton's method for a zero of the natural gradient, where descent cannot reach it.

A gross outlier's predictor is so uncertain that a fixed cubature rule hardly resolves its loss.
The averaged derivatives then disagree with the averaged value, and descent stalls near the solution
or circles it. Newton's method needs no value. In whitened coordinates its Jacobian is I but for a
few directions for each such row, so a few passes solve for each step.
"""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
import scipy

from avu.core.arrays import Vector
from avu.core.gaussian import Gaussian
from avu.core.linalg import inverse_of_lower
from avu.learners.variational import FreeEnergy, Search, begin

# Chosen by hand: the most Newton steps, the most passes that solve for one, and the residual below
# which finite differences meet rounding.
_STEPS, _PASSES, _ROUNDING = 15, 20, 1e-11


def nearest_root(
    energy_at: Callable[[Gaussian], FreeEnergy], start: Gaussian, tolerance: float
) -> Search:
    """Looks for a stationary Gaussian near a given one, by a Newton-Krylov method.

    The unknowns are a shift u and a symmetric matrix A. With the start's mean m and precision
    L L', they give the mean m + L'^-1 u and the precision L exp(A) L', which is always valid.

    Args:
        energy_at: Gives the free energy of a Gaussian with its derivatives, in one pass.
        start: Where to begin. Unless the model is log-concave, the root may be a saddle point.
        tolerance: The squared natural-gradient norm at which to stop.

    Returns:
        A search at the Gaussian with the least norm that was seen, which counts these passes.

    References:
        Knoll and Keyes (2004), Jacobian-free Newton-Krylov methods: a survey of approaches and
        applications.
    """
    mean, factor, size = start.mean, np.linalg.cholesky(start.precision), len(start.mean)
    whitener, best = np.asarray(inverse_of_lower(factor)), begin(start, energy_at(start))

    def residual(change: Vector) -> Vector:
        nonlocal best
        growth = change[size:].reshape(size, size)
        logs, axes = np.linalg.eigh(growth + growth.T)
        root = factor @ axes * np.exp(logs / 4)
        q = Gaussian(mean + change[:size] @ whitener, root @ root.T)
        energy = energy_at(q)
        best, norm = best._replace(n_passes=best.n_passes + 1), energy.squared_gradient_norm
        if norm < best.norm:
            best = best._replace(q=q, energy=energy, norm=norm)
        return np.append(whitener @ energy.gradient, -whitener @ energy.excess @ whitener.T)

    # SciPy raises a ValueError where a step overflows. The caller judges the result by its norm.
    with suppress(scipy.optimize.NoConvergence, ValueError), np.errstate(all="ignore"):
        scipy.optimize.newton_krylov(
            residual,
            np.zeros(size + size**2),
            maxiter=_STEPS,
            inner_maxiter=_PASSES,
            f_tol=max(tolerance**0.5, _ROUNDING),
            tol_norm=np.linalg.norm,
        )
    return best
