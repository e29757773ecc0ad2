"""Variational inference with a diagonal covariance."""

from avu.learners.direct import minimise
from avu.models.base import Model
from avu.values.compilation import compiled
from avu.values.gaussian import Gaussian, renyi_divergence
from avu.values.precision import Array
from avu.values.rows import Rows
from avu.values.status import Status, require_ok


def mean_field(model: Model, prior: Gaussian, rows: Rows, start: Gaussian) -> Gaussian:
    """argmin E_q[-log p(rows | W)] + KL(q || prior), from a full-covariance fit."""
    q, converged = _solve(model, prior, rows, start)
    require_ok(Status.OK if converged else Status.NOT_CONVERGED, "the mean-field fit")
    return q


@compiled(0)
def _solve(model: Model, prior: Gaussian, rows: Rows, start: Gaussian) -> tuple[Gaussian, Array]:
    def energy(mean: Array, root: Array) -> Array:
        return model.expected_loss(mean, root @ root.T, rows) + renyi_divergence(
            mean, root, prior, 1
        )

    return minimise(energy, start, "diagonal", 1000)
