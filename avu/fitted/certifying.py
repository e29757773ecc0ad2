"""A stored model against a refit on the rows that are in it."""

import numpy as np

from avu.certificates.certificate import EXACT_POSTERIOR, Certificate, Retraining
from avu.certificates.rerun import distance_certificates
from avu.certificates.risk import RiskBounds
from avu.core.gaussian import compiled_kl
from avu.core.rows import Rows
from avu.fitted.draws import exact_draws, gaussian_like
from avu.fitted.fitting import retrain
from avu.fitted.frame import Snapshot
from avu.fitted.ledger import Ledger
from avu.fitted.readout import Certification, summary
from avu.learners.nuts import CHAINS
from avu.reports.report import contour_data

_CONFIDENCE = 0.95


def certification(ledger: Ledger, retained: Rows) -> Certification:
    frame, q, subject = ledger.state.frame, ledger.state.statistic.posterior, "this model"
    if ledger.state.draws is not None:
        subject = "its Gaussian"
    retraining, erased = retrain(frame, retained), sum(receipt.n_erased for receipt in ledger.log)
    # Nothing says how the erased rows were chosen, so the bound on the risk assumes the worst.
    risk = RiskBounds(
        retraining,
        frame.scaling,
        frame.settings.standardize,
        frame.settings.prior_scale,
        erased,
        _CONFIDENCE,
    )
    certificates = (
        *distance_certificates(subject, q, retraining, np.random.default_rng(0), _CONFIDENCE),
        risk.data_free(subject, q),
        *risk.learnt(subject, q),
    )
    if ledger.state.draws is not None:
        certificates = (_kl_of_draws(ledger.state, retraining), *certificates)
    page = {
        "subject": "this model",
        "description": (
            f"A {frame.model.name} model of {frame.schema.target}, "
            f"with {frame.sums.n_rows} rows in it and "
            f"{erased} erased. Its latest receipt is {ledger.log[-1].hash}."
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
    assert state.draws is not None
    per_chain, guide = state.draws[..., 0].size // CHAINS, retraining.fit.posterior
    fresh, again = (
        gaussian_like(exact_draws(state.frame, retraining.rows, guide, per_chain, seed))
        for seed in (1001, 1002)
    )
    certificate = Certificate(
        "kl_of_moments",
        "this model",
        "estimate",
        EXACT_POSTERIOR,
        assumptions=("only the draws' mean and covariance are compared",),
    )
    kl = compiled_kl(summary(state), fresh)
    return certificate.at(float(kl), noise_floor=float(compiled_kl(again, fresh)))
