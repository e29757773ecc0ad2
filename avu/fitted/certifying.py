"""A stored model against a refit on the rows that are in it."""

import numpy as np

from avu.certificates.certificate import EXACT_POSTERIOR, Certificate, Retraining
from avu.certificates.pac_bayes import RiskBounds
from avu.certificates.rerun import distance_certificates
from avu.core.gaussian import compiled_kl
from avu.core.rows import Rows
from avu.fitted.draws import exact_draws, gaussian_like
from avu.fitted.fitting import retrain
from avu.fitted.frame import Snapshot
from avu.fitted.ledger import Ledger
from avu.fitted.readout import Certification, summary
from avu.reports.report import Report, contour_data

_CONFIDENCE = 0.95  # by convention


def certification(ledger: Ledger, retained: Rows) -> Certification:
    state, frame, q = ledger.state, ledger.state.frame, ledger.state.statistic.posterior
    subject, settings = "this model" if state.draws is None else "its Gaussian", frame.settings
    retraining, erased = retrain(frame, retained), sum(receipt.n_erased for receipt in ledger.log)
    # Nothing says how the erased rows were chosen, so the bound on the risk assumes the worst.
    risk = RiskBounds(
        retraining, frame.scaling, settings.standardize, settings.prior_scale, erased, _CONFIDENCE
    )
    certificates = (
        *distance_certificates(subject, q, retraining, np.random.default_rng(0), _CONFIDENCE),
        risk.data_free(subject, q),
        *risk.learnt(subject, q),
    )
    if state.draws is not None:
        certificates = (_kl_of_draws(state, retraining), *certificates)
    page: Report = {
        "certificates": list(certificates),
        "subject": "this model",
        "description": (
            f"A {frame.model.name} model of {frame.schema.target}, with {frame.sums.n_rows} rows "
            f"in it and {erased} erased. Its latest receipt is {ledger.log[-1].hash}."
        ),
        "contours": contour_data(frame.names, None, q, retraining.fit.posterior),
    }
    kl = certificates[0].value
    assert kl is not None, "retrain returns only fits that converged"
    return Certification(kl, certificates, page)


def _kl_of_draws(state: Snapshot, retraining: Retraining) -> Certificate:
    """Moved draws have no density without the erased rows, so only their moments are compared.

    A second run of NUTS shows how much of the figure is Monte Carlo noise.
    """
    per_chain, guide = state.draws_per_chain, retraining.fit.posterior
    fresh, again = (
        gaussian_like(exact_draws(state.frame, retraining.rows, guide, per_chain, seed))
        for seed in (1001, 1002)
    )
    only = ("only the draws' mean and covariance are compared",)
    certificate = Certificate(
        "kl_of_moments", "this model", "estimate", EXACT_POSTERIOR, assumptions=only
    )
    kl = compiled_kl(summary(state), fresh)
    return certificate.at(float(kl), noise_floor=float(compiled_kl(again, fresh)))
