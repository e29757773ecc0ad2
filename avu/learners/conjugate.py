"""Bayes' rule in closed form, for a likelihood that is Gaussian in the parameters."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from avu.errors import InputError
from avu.learners.base import Fit, Learner
from avu.models.base import Model
from avu.values.gaussian import Gaussian
from avu.values.rows import Rows
from avu.values.status import Status


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Conjugate(Learner):
    """P = P_0 + H and m = m_0 - P^-1 g, with the loss's derivatives g and H at the prior mean."""

    name = "conjugate"

    def solve(self, model: Model, prior: Gaussian, rows: Rows, start: Gaussian | None) -> Fit:
        if not model.quadratic:
            raise InputError(f"the {model.name} model is not conjugate; use learner=variational")
        data = model.moments(prior.mean, jnp.zeros_like(prior.precision), rows)
        precision = prior.precision + data.hessian
        mean = prior.mean - jnp.linalg.solve(precision, data.gradient)
        status = jnp.where(jnp.isfinite(mean).all(), Status.OK, Status.NOT_FINITE)
        return Fit(Gaussian(mean, precision), status, jnp.array(1), jnp.array(0.0))
