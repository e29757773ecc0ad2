"""Certificates that compare a stored Gaussian, or its draws, with a refit on its rows."""

import numpy as np

from avu.certificates.certificate import EXACT_POSTERIOR, Certificate, Retraining
from avu.certificates.pac_bayes import RiskBounds
from avu.certificates.rerun import distance_certificates
from avu.core.gaussian import compiled_kl
from avu.core.rows import Rows
from avu.reports.report import Contours, contour_data
from avu.statistics.state import State
from avu.store.draws import draws_per_chain, exact_draws, gaussian_like, gaussian_of
from avu.store.gaussian_fit import retrain
from avu.store.preprocessor import Preprocessor

_CONFIDENCE = 0.95  # by convention


def certificates_of(
    prep: Preprocessor, state: State, retained: Rows, n_erased: int
) -> tuple[tuple[Certificate, ...], Contours]:
    """Refits, and gives the KL to that refit and the bounds on the risk.

    Args:
        prep, state: The stored model.
        retained: The encoded rows that are in it.
        n_erased: How many rows have left it since it was first fitted.

    Returns:
        The certificates, with the KL first, and the two posteriors' contours for a plot.
    """
    q, retraining, settings = state.posterior, retrain(prep, retained), prep.settings
    subject, rng = "this model" if state.draws is None else "its Gaussian", np.random.default_rng(0)
    certificates = tuple(distance_certificates(subject, q, retraining, rng, _CONFIDENCE))
    # Those bounds need like and independent rows, and a prior that they can free of their means.
    if not (prep.schema.weights or prep.schema.groups or prep.fills):
        # Nothing says how the erased rows were chosen, so the bound on the risk assumes the worst.
        prior = prep.scaling, settings.standardize, settings.prior_scale
        risk = RiskBounds(retraining, *prior, n_erased, _CONFIDENCE)
        certificates += (risk.data_free(subject, q), *risk.learnt(subject, q))
    if state.draws is not None:
        certificates = (_kl_of_draws(prep, state, retraining), *certificates)
    return certificates, contour_data(prep.names, None, q, retraining.fit.posterior)


def _kl_of_draws(prep: Preprocessor, state: State, retraining: Retraining) -> Certificate:
    """Estimates the KL from the stored draws to fresh NUTS draws, from their moments.

    The density of moved draws cannot be evaluated without the erased rows, so only means and
    covariances are compared. A second run of NUTS shows how much of the figure is Monte Carlo
    noise.
    """
    per_chain, guide = draws_per_chain(state), retraining.fit.posterior
    fresh, again = (
        gaussian_like(exact_draws(prep, retraining.rows, guide, per_chain, seed))
        for seed in (1001, 1002)
    )
    only = ("only the draws' mean and covariance are compared",)
    kl = Certificate("kl_of_moments", "this model", "estimate", EXACT_POSTERIOR, assumptions=only)
    noise_floor = float(compiled_kl(again, fresh))
    return kl.at(float(compiled_kl(gaussian_of(state), fresh)), noise_floor=noise_floor)
