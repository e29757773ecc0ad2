"""Variational unlearning, optimised afresh for each request."""

from dataclasses import dataclass, field

import jax

from avu.learners.free_energy import free_energy
from avu.learners.natural_gradient import descend
from avu.models.base import Model
from avu.statistics.expansion import Request, expand
from avu.statistics.statistic import Statistic
from avu.unlearners.base import Unlearner, Update
from avu.values.gaussian import Gaussian
from avu.values.precision import Array
from avu.values.status import Status


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PerRequestEubo(Unlearner):
    """argmin_q E_q log p(D_e | W) + KL(q || q_D) (Nguyen, Low and Jaillet 2020, at lambda = 0).

    That is variational inference with q_D as the prior and each erased row counted minus once.
    q_D is not the exact posterior, so the minimum is biased and may not exist. The status says
    when the search diverged.
    """

    max_passes: int = field(default=300, metadata={"static": True})

    name = "eubo"

    @property
    def needs(self) -> str:
        return "gaussian"

    def update(self, model: Model, draw: Array, statistic: Statistic, request: Request) -> Update:
        expansion = expand(model, draw, statistic, request)
        # q_D times the new prior over the old one.
        precision = expansion.precision + expansion.erased.hessian
        swap = jax.numpy.linalg.solve(precision, expansion.pull - expansion.erased.gradient)
        fitted = Gaussian(expansion.origin + swap, precision)
        negated = request.rows._replace(weight=-request.rows.weight)
        fit, _ = descend(
            lambda q: free_energy(model, fitted, negated, q, statistic.smoothing),
            fitted,
            tolerance=1e-10,
            max_passes=self.max_passes,
        )
        return Update(fit.posterior, expansion.higher, converged=fit.status == Status.OK)
