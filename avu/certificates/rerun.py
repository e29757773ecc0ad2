"""KL to the same learner, run again on the retained rows."""

import jax
import jax.numpy as jnp

from avu.certificates.certificate import RERUN, Certificate, Retraining
from avu.learners.free_energy import free_energy
from avu.learners.natural_gradient import descend
from avu.models.base import Model
from avu.values.compilation import compiled
from avu.values.gaussian import Gaussian, kl_divergence
from avu.values.precision import Array
from avu.values.rows import Rows
from avu.values.status import Status

compiled_kl = compiled()(kl_divergence)


def kl_to_refit(method: str, q: Gaussian, retraining: Retraining) -> Certificate:
    """The closed-form KL between two Gaussians: Jose and Simeone (2021), equation (4)."""
    certificate = Certificate(
        "kl_to_refit", method, "exact", RERUN, assumptions=("the refit converged",)
    )
    if retraining.fit.status != Status.OK:
        return certificate.withhold("the refit did not converge")
    return certificate.at(float(compiled_kl(q, retraining.fit.posterior)))


def kl_from_gradient(
    method: str, q: Gaussian, retraining: Retraining, passes: int = 1
) -> Certificate:
    """KL(q || q'), where q' is `passes` natural-gradient steps from q. It needs no refit.

    For one pass this is half the squared natural-gradient norm to leading order, and exact
    for a conjugate model. It omits the coupling of mean and covariance, which more passes add.
    """
    model, learner, prior, rows, _ = retraining
    name = "kl_one_pass" if passes == 1 else f"kl_{passes}_passes"
    certificate = Certificate(
        name, method, "estimate", RERUN, assumptions=("the KL is below about 0.1",)
    )
    return certificate.at(float(_kl_after_passes(model, learner.smoothing, prior, rows, q, passes)))


@compiled(0, 1)
def _kl_after_passes(
    model: Model, smoothing: float, prior: Gaussian, rows: Rows, q: Gaussian, passes: int
) -> Array:
    near, energy = descend(
        lambda at: free_energy(model, prior, rows, at, smoothing), q, 0.0, passes
    )
    precision = near.posterior.precision + energy.excess
    move = jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(precision), True), energy.gradient)
    return kl_divergence(q, Gaussian(near.posterior.mean - move, precision))
