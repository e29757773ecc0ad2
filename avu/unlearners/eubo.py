"""Variational unlearning, optimised afresh for each request."""

from dataclasses import dataclass, field

import jax

from avu.errors import InputError
from avu.learners.direct import minimise
from avu.learners.free_energy import free_energy
from avu.learners.natural_gradient import descend
from avu.models.base import Model
from avu.statistics.expansion import Request, expand
from avu.statistics.statistic import Statistic
from avu.unlearners.adjusted import adjusted_loss, check_options, squared_radius, with_new_prior
from avu.unlearners.base import Unlearner, Update
from avu.values.compilation import compiled
from avu.values.gaussian import Gaussian, renyi_divergence
from avu.values.precision import Array
from avu.values.rows import Rows
from avu.values.status import Status


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PerRequestEubo(Unlearner):
    """argmin_q E_q log p_adj(D_e | W) + D(q || q_D) (Nguyen, Low and Jaillet 2020).

    `threshold` is their lambda. D is the Renyi divergence of order `alpha`, which at 1 is the KL.
    q_D is not the exact posterior, so the minimum is biased and may not exist. The status says
    when the search diverged.
    """

    max_passes: int = field(default=300, metadata={"static": True})
    threshold: float = field(default=0.0, metadata={"static": True})
    family: str = field(default="full", metadata={"static": True})
    alpha: float = field(default=1.0, metadata={"static": True})

    name = "eubo"

    def __post_init__(self) -> None:
        check_options(self.threshold, self.family)
        if not (isinstance(self.alpha, int | float) and self.alpha > 0):
            raise InputError(f"alpha must be a positive number, not {self.alpha!r}")

    @property
    def needs(self) -> str:
        return "gaussian"

    def update(self, model: Model, draw: Array, statistic: Statistic, request: Request) -> Update:
        expansion = expand(model, draw, statistic, request)
        fitted = with_new_prior(expansion)
        if (self.threshold, self.family, self.alpha) != (0, "full", 1):
            limit = squared_radius(self.threshold) if self.threshold else None
            q, converged = minimise_eubo.__wrapped__(
                model, self.family, self.alpha, self.max_passes, request.rows, fitted, limit
            )
            return Update(q, expansion.higher, converged=converged)
        # This is variational inference with q_D as the prior and each row counted minus once.
        negated = request.rows._replace(weight=-request.rows.weight)
        fit, _ = descend(
            lambda q: free_energy(model, fitted, negated, q, statistic.smoothing, penalised=False),
            fitted,
            tolerance=1e-10,
            max_passes=self.max_passes,
        )
        return Update(fit.posterior, expansion.higher, converged=fit.status == Status.OK)


@compiled(0, 1, 2, 3)
def minimise_eubo(
    model: Model,
    family: str,
    alpha: float,
    max_steps: int,
    erased: Rows,
    fitted: Gaussian,
    limit: Array | None,
) -> tuple[Gaussian, Array]:
    """`limit` is the squared radius of the adjusted likelihood, or None for the plain one."""

    def eubo(mean: Array, root: Array) -> Array:
        if limit is None:
            loss = model.expected_loss(mean, root @ root.T, erased)
        else:
            loss = adjusted_loss(model, erased, fitted, limit)(mean, root)
        return renyi_divergence(mean, root, fitted, alpha) - loss

    return minimise(eubo, fitted, family, max_steps)
