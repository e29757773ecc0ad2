"""A state's posterior, predictions and certificates, in the raw columns' units."""

from typing import TYPE_CHECKING

import numpy as np
from scipy.special import ndtri

from avu.certificates.certificate import EXACT_POSTERIOR, Certificate, Retraining
from avu.certificates.dossier import distance_certificates
from avu.certificates.rerun import compiled_kl
from avu.certificates.risk import RiskBounds
from avu.errors import InputError
from avu.learners.nuts import CHAINS
from avu.models.prediction import Prediction, predict
from avu.reports.contours import contour_data
from avu.stored.draws import exact_draws, gaussian_like, moments_of
from avu.stored.fitting import retrain
from avu.stored.ledger import Ledger
from avu.stored.results import Certification, Posterior
from avu.stored.state import State
from avu.tables.table import Table
from avu.tasks.scaling import rescaled
from avu.values.gaussian import Gaussian
from avu.values.precision import Array
from avu.values.rows import Rows

if TYPE_CHECKING:
    import pandas as pd

_CONFIDENCE = 0.95


def raw_root(state: State) -> tuple[Array, Array]:
    """The Gaussian's mean, and a matrix R with R R' its covariance."""
    matrix, shift = state.frame.model.reparametrisation(state.frame.scaling.inverse())
    mean, precision = state.statistic.posterior
    return matrix @ mean + shift, matrix @ np.linalg.inv(np.linalg.cholesky(precision)).T


def raw_posterior(state: State) -> Posterior:
    if state.draws is not None:
        return Posterior(state.frame.names, *moments_of(state.frame.to_raw(state.draws)))
    mean, root = raw_root(state)
    return Posterior(state.frame.names, mean, root @ root.T)


def one_draw(state: State, rng: np.random.Generator) -> Array:
    if state.draws is not None:
        return state.frame.to_raw(rng.choice(rng.choice(state.draws)))
    mean, root = raw_root(state)
    return mean + root @ rng.standard_normal(len(mean))


def all_draws(state: State, seed: int | None) -> Array:
    """Shaped (chain, draw, parameter): the stored ones, or fresh ones from the Gaussian."""
    if state.draws is not None:
        return state.draws
    noise = np.random.default_rng(seed).standard_normal((CHAINS, 1000, state.statistic.mean.size))
    return np.asarray(state.statistic.posterior.draws(noise))


def _summary(state: State) -> Gaussian:
    return state.statistic.posterior if state.draws is None else gaussian_like(state.draws)


def predictions(state: State, table: Table, level: float) -> "pd.DataFrame":
    import pandas as pd

    if not 0 < level < 1:
        raise InputError(f"level must be between 0 and 1, not {level!r}")
    frame, schema = state.frame, state.frame.schema
    if not frame.model.independent:
        raise InputError("an autoregression does not forecast; read its posterior instead")
    rows = rescaled(schema.design(schema.complete_rows(table, with_target=False)), frame.scaling)
    columns = {schema.id: table.text(schema.id)} if schema.id in table.columns else {}
    if frame.program:
        from avu.programs.checks import check_rows
        from avu.programs.prediction import predict_sites

        draws = np.concatenate(all_draws(state, 0))
        check_rows(frame.program, rows, table, draws[0], with_target=False)
        return pd.DataFrame(columns | predict_sites(frame.program, draws, rows, level))
    result = predict(frame.model, _summary(state), rows, level)
    if frame.model.target == "classes":
        for i, label in enumerate(schema.classes or []):
            columns |= {
                f"{label}:{name}": part[:, i]
                for name, part in zip(("probability", "lower", "upper"), result, strict=True)
            }
    elif frame.model.target == "binary":
        columns |= dict(zip(("probability", "lower", "upper"), result, strict=True))
    else:
        names = ("mean", "lower", "upper", "outcome_lower", "outcome_upper")
        parts = np.array([*result, *_outcome_interval(state, result, level)])
        columns |= dict(
            zip(names, parts * frame.scaling.scale[-1] + frame.scaling.centre[-1], strict=True)
        )
    return pd.DataFrame(columns)


def _outcome_interval(state: State, result: Prediction, level: float) -> Array:
    """For a new outcome: a normal or a negative binomial with the predictive mean and variance."""
    from scipy.stats import nbinom

    z = ndtri((1 + level) / 2)
    if state.frame.model.target == "count":
        size = 1 / np.expm1((np.log(result.upper / result.lower) / (2 * z)) ** 2).clip(1e-9)
        return nbinom.ppf([[(1 - level) / 2], [(1 + level) / 2]], size, size / (size + result.mean))
    q = _summary(state)
    noise = np.exp(2 * q.mean[-1] + 2 * float(q.covariance[-1, -1]))
    reach = np.sqrt((result.upper - result.mean) ** 2 + z**2 * noise)
    return result.mean - reach, result.mean + reach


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


def _kl_of_draws(state: State, retraining: Retraining) -> Certificate:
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
    kl = compiled_kl(_summary(state), fresh)
    return certificate.at(float(kl), noise_floor=float(compiled_kl(again, fresh)))
