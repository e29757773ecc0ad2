"""The PAC-Bayes view of unlearning in Jose and Simeone (2021). Equation numbers are theirs."""

from collections.abc import Callable

import numpy as np

from avu.certificates.certificate import POPULATION, Certificate
from avu.certificates.exact_posterior import LogMean, log_mean_exp
from avu.core.gaussian import Gaussian
from avu.core.rows import Rows
from avu.models.model import Model, row_losses

# Chosen by hand: the draws that estimate xi, and the requests that they are shared among.
_DRAWS, _REQUESTS = 2000, 100


def general_bound(
    kl: float, log_xi: float, delta: float, inverse: Callable[[float], float]
) -> float:
    """(6): F(E_P A) <= KL(P || Q) + log(xi / delta), with xi = E_D E_Q exp F(A), for convex F.

    It holds with probability 1 - delta, for all P at once. `inverse` solves it for E_P A.
    """
    return inverse(kl + log_xi - np.log(delta))


def irm_objective(training_loss: float, kl: float, beta: float) -> float:
    """(7): E_P Lhat + KL(P || Q) / beta. Among all P, the Gibbs posterior minimises it."""
    return training_loss + kl / beta


def eubo_bound(eubo: float, log_xi: float, m: int, delta: float) -> float:
    """(11): E L(W) <= (EUBO + log(xi_1 / delta)) / m, for the log loss L and m uniform rows."""
    return general_bound(eubo, log_xi, delta, lambda total: total / m)


def estimate_xi(
    model: Model, fitted: Gaussian, rows: Rows, test: Rows, m: int, rng: np.random.Generator
) -> LogMean:
    """log xi_1 from this one D, with the test rows for the population. It tends to be too low."""
    draws = np.asarray(fitted.draws(rng.standard_normal((_DRAWS, fitted.mean.size))))
    population = np.asarray(row_losses(model, test, draws)).mean(1)
    erased = [
        row_losses(model, rows.take(rng.choice(len(rows.y), m, replace=False)), share).sum(1)
        for share in np.split(draws, _REQUESTS)
    ]
    return log_mean_exp(m * population + np.concatenate(erased))


def loss_estimate(name: str, method: str, *assumptions: str) -> Certificate:
    """(11) or (13), as yet without a value. With an estimated xi, neither is a bound."""
    direction = "expected log loss on a new row"
    assumptions += ("the request is a uniform sample", "xi is finite; sampling underestimates it")
    return Certificate(name, method, "estimate", POPULATION, direction, assumptions=assumptions)


def estimated_eubo_bound(
    model: Model, loss: Certificate, xi: LogMean | None, m: int, confidence: float
) -> Certificate:
    """(11) term by term, from a method's information loss."""
    certificate = loss_estimate("pac_bayes_11", loss.method, "rows are independent")
    if xi is None:
        return certificate.withhold("it needs test rows and a uniform request")
    if loss.value is None:
        return certificate.withhold(str(loss.withheld))
    if model.target == "real":
        return certificate.at(np.inf, log_xi=np.inf)  # xi_1 diverges for a Gaussian likelihood
    forgetting, regularising = loss.terms["forgetting"], loss.terms["regularising"]
    guessing = np.log(max(2, model.n_outputs)) if model.target != "count" else np.inf
    return certificate.at(
        eubo_bound(forgetting + regularising, xi.value, m, 1 - confidence),
        vacuous_from=guessing,
        forgetting=forgetting,
        regularising=regularising,
        log_xi=xi.value,
        log_inverse_delta=-np.log1p(-confidence),
        m=m,
        xi_pareto_k=xi.pareto_k,
    )
