"""A stored model against a refit on the rows that are in it."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from avu.certificates.certificate import (
    EXACT_POSTERIOR,
    ONE_RELEASE,
    RERUN,
    Certificate,
    Retraining,
    attacker_limit,
)
from avu.certificates.pac_bayes import RiskBounds
from avu.certificates.rerun import distance_certificates
from avu.core.gaussian import compiled_kl
from avu.core.rows import Rows
from avu.mode.point import polish
from avu.reports.report import Contours, Report, contour_data
from avu.store.at_mode import AtMode, objective_of
from avu.store.draws import exact_draws, gaussian_like
from avu.store.fitting import retrain
from avu.store.ledger import Ledger
from avu.store.preprocessor import Snapshot
from avu.store.readout import Certification, summary
from avu.tables.table import whole

_CONFIDENCE = 0.95  # by convention
_REFIT_ERROR = 1e-18  # nats


def certification(ledger: Ledger, retained: Iterable[Rows]) -> Certification:
    state, preprocessor = ledger.state, ledger.state.preprocessor
    erased = sum(receipt.n_erased + receipt.n_changed for receipt in ledger.log)
    if isinstance(state, AtMode):
        certificates, contours = _of_mode(state, retained), Contours()
    else:
        certificates, contours = _of_gaussian(state, whole(retained), erased)
    page: Report = {
        "certificates": list(certificates),
        "subject": "this model",
        "description": (
            f"A {preprocessor.model.name} model of {preprocessor.schema.target}, with {preprocessor.sums.n_rows} rows "
            f"in it and {erased} erased. Its latest receipt is {ledger.log[-1].hash}."
        ),
        "contours": contours,
    }
    kl = certificates[0].value
    assert kl is not None, "a refit that does not converge raises"
    return Certification(kl, certificates, page)


def _of_mode(state: AtMode, retained: Iterable[Rows]) -> tuple[Certificate, ...]:
    mode, objective = state.statistic, objective_of(state.preprocessor, retained)
    refit = polish(replace(mode, proof=None), objective, _REFIT_ERROR)[0].w
    half_square = "half the squared distance to the refit, in the refit's Hessian"
    error = Certificate("error_of_point", "this model", "exact", RERUN, half_square)
    certificates = [error.at(objective.error(mode.w, refit))]
    if noise := state.preprocessor.settings.noise:
        kl = Certificate("kl_to_refit", "this model", "exact", RERUN, scope=ONE_RELEASE)
        kl = kl.at((((mode.w - refit) / noise) ** 2).sum() / 2)
        bound = replace(kl, name="kl_bound", kind="bound", confidence=1.0, measured=kl.value)
        certificates += [kl, attacker_limit(kl), bound.at(state.kl_bound)]
    return tuple(certificates)


def _of_gaussian(
    state: Snapshot, retained: Rows, erased: int
) -> tuple[tuple[Certificate, ...], Contours]:
    preprocessor, q, retraining = (
        state.preprocessor,
        state.statistic.posterior,
        retrain(state.preprocessor, retained),
    )
    subject, settings = (
        "this model" if state.draws is None else "its Gaussian",
        preprocessor.settings,
    )
    rng = np.random.default_rng(0)
    certificates = tuple(distance_certificates(subject, q, retraining, rng, _CONFIDENCE))
    # Those bounds need rows of equal weight, and a prior that they can free of the rows' means.
    if not (preprocessor.schema.weights or preprocessor.fills):
        # Nothing says how the erased rows were chosen, so the bound on the risk assumes the worst.
        prior = preprocessor.scaling, settings.standardize, settings.prior_scale
        risk = RiskBounds(retraining, *prior, erased, _CONFIDENCE)
        certificates += (risk.data_free(subject, q), *risk.learnt(subject, q))
    if state.draws is not None:
        certificates = (_kl_of_draws(state, retraining), *certificates)
    return certificates, contour_data(preprocessor.names, None, q, retraining.fit.posterior)


def _kl_of_draws(state: Snapshot, retraining: Retraining) -> Certificate:
    """Moved draws have no density without the erased rows, so only their moments are compared.

    A second run of NUTS shows how much of the figure is Monte Carlo noise.
    """
    per_chain, guide = state.draws_per_chain, retraining.fit.posterior
    fresh, again = (
        gaussian_like(exact_draws(state.preprocessor, retraining.rows, guide, per_chain, seed))
        for seed in (1001, 1002)
    )
    only = ("only the draws' mean and covariance are compared",)
    certificate = Certificate(
        "kl_of_moments", "this model", "estimate", EXACT_POSTERIOR, assumptions=only
    )
    kl = compiled_kl(summary(state), fresh)
    return certificate.at(float(kl), noise_floor=float(compiled_kl(again, fresh)))
