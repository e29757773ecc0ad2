"""Full-covariance Gaussian variational inference."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from avu.learners.base import Fit, Learner
from avu.learners.free_energy import free_energy
from avu.learners.natural_gradient import descend
from avu.models.base import Model
from avu.values.gaussian import Gaussian
from avu.values.precision import Array
from avu.values.rows import Rows


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Variational(Learner):
    """argmin_q KL(q || p(W | rows)), to a squared natural-gradient norm below `tolerance`."""

    tolerance: float = 1e-12
    max_passes: int = 2000

    name = "variational"

    def solve(self, model: Model, prior: Gaussian, rows: Rows, start: Gaussian | None) -> Fit:
        return descend(
            lambda q: free_energy(model, prior, rows, q, self.smoothing),
            cold_start(model, prior, rows) if start is None else start,
            self.tolerance,
            self.max_passes,
        )[0]


def cold_start(model: Model, prior: Gaussian, rows: Rows) -> Gaussian:
    mean = model.initial_mean(rows)
    hessian = model.moments(mean, jnp.zeros_like(prior.precision), rows).hessian
    return narrow_start(model, prior, mean, hessian)


def narrow_start(model: Model, prior: Gaussian, mean: Array, hessian: Array) -> Gaussian:
    """Expectations under a wide prior can overflow. `hessian` is the loss's, at `mean`."""
    if not model.log_concave:
        hessian = abs(hessian) * np.eye(len(hessian))
    return Gaussian(mean, prior.precision + hessian)
