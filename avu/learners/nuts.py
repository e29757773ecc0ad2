"""Draws from the exact posterior, by NumPyro's NUTS, with their convergence checked."""

from typing import NamedTuple

import jax
import numpy as np

from avu.models.base import Model
from avu.models.densities import log_joint
from avu.values.gaussian import Gaussian, inverse_factor
from avu.values.precision import Array
from avu.values.rows import Rows

_CHAINS, _MAX_R_HAT, _MIN_EFFECTIVE = 4, 1.01, 400


class Chains(NamedTuple):
    """`draws` is shaped (chain, draw, parameter). `problem` is None if the chains converged."""

    draws: Array
    problem: str | None


def sample_posterior(
    model: Model, prior: Gaussian, rows: Rows, guide: Gaussian, n_draws: int, seed: int
) -> Chains:
    """Sample in coordinates whitened by `guide`. It affects the speed, not the answer."""
    from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
    from numpyro.infer import MCMC, NUTS

    whitener = inverse_factor(guide.precision)
    kernel = NUTS(potential_fn=lambda z: -log_joint(model, prior, rows, guide.mean + z @ whitener))
    sampler = MCMC(
        kernel,
        num_warmup=500,
        num_samples=n_draws,
        num_chains=_CHAINS,
        chain_method="vectorized",
        progress_bar=False,
    )
    start = 1.5 * np.random.default_rng(seed).standard_normal((_CHAINS, guide.mean.size))
    sampler.run(jax.random.key(seed), init_params=start, extra_fields=("diverging",))
    draws = np.asarray(guide.mean + sampler.get_samples(group_by_chain=True) @ whitener)
    diverged = int(sampler.get_extra_fields()["diverging"].sum())
    r_hat, effective = np.max(split_gelman_rubin(draws)), np.min(effective_sample_size(draws))
    problem = None
    if diverged or not (r_hat < _MAX_R_HAT and effective > _MIN_EFFECTIVE):
        problem = (
            f"NUTS did not converge (R-hat {r_hat:.3f}, {effective:.0f} effective draws, "
            f"{diverged} divergences)"
        )
    return Chains(draws, problem)
