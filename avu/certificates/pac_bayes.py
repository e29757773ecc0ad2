"""The PAC-Bayes view of unlearning in Jose and Simeone (2021). Equation numbers are theirs."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import betaln, digamma, logsumexp
from scipy.stats import binom

from avu.certificates.certificate import POPULATION, Certificate
from avu.certificates.exact_posterior import LogMean, log_mean_exp
from avu.core.arrays import Array
from avu.core.gaussian import Gaussian
from avu.core.rows import Rows
from avu.errors import InputError
from avu.models.model import Model, row_losses


class Beta(NamedTuple):
    """Beta(a, b) over the probability of a one. The fields may be arrays."""

    a: Array
    b: Array

    def learn(self, ones: Array, zeros: Array) -> "Beta":
        """Bayes' rule."""
        return Beta(self.a + ones, self.b + zeros)

    def unlearn(self, ones: int, zeros: int) -> "Beta":
        """The optimal deletion rule p(W|D) / p(D_e|W) (information deletion, Theorem 1)."""
        if ones >= self.a or zeros >= self.b:
            raise InputError(f"{ones} ones and {zeros} zeros are more than {self} has learnt")
        return self.learn(-ones, -zeros)

    def expected_log_likelihood(self, ones: Array, zeros: Array) -> Array:
        """E[ones log W + zeros log(1 - W)], from E log W = digamma(a) - digamma(a + b)."""
        total = digamma(self.a + self.b)
        return ones * (digamma(self.a) - total) + zeros * (digamma(self.b) - total)

    def log_moment(self, ones: Array, zeros: Array) -> Array:
        """log E[W^ones (1 - W)^zeros] = log B(a + ones, b + zeros) - log B(a, b)."""
        return betaln(self.a + ones, self.b + zeros) - betaln(self.a, self.b)

    def kl_divergence(self, other: "Beta") -> Array:
        """KL(self || other), since other is self times W^(a' - a) (1 - W)^(b' - b), normalised."""
        gap = (other.a - self.a, other.b - self.b)
        return self.log_moment(*gap) - self.expected_log_likelihood(*gap)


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


class BernoulliXi(NamedTuple):
    log_finite_terms: float
    diverging_probability: float

    @property
    def log_strict(self) -> float:
        return np.inf if self.diverging_probability > 0 else self.log_finite_terms


def bernoulli_xi(rate: float, n: int, m: int, prior: Beta) -> BernoulliXi:
    """xi_1 = E_{D, D_e} E_{P(W|D)} exp(m L(W) - log p(D_e|W)), summed exactly over the counts.

    The inner expectation is a Beta integral. It diverges when D_r has too few ones or zeros.
    """
    retained, erased = np.ogrid[: n - m + 1, : m + 1]
    log_mass = binom.logpmf(retained, n - m, rate) + binom.logpmf(erased, m, rate)
    posterior = prior.learn(retained + erased, n - retained - erased)
    powers = (-m * rate - erased, -m * (1 - rate) - (m - erased))
    finite = np.minimum(*posterior.learn(*powers)) > 0
    with np.errstate(invalid="ignore"):
        terms = log_mass + posterior.log_moment(*powers)
    return BernoulliXi(float(logsumexp(terms[finite])), float(np.exp(log_mass[~finite]).sum()))


def estimate_xi(
    model: Model,
    fitted: Gaussian,
    rows: Rows,
    test: Rows,
    m: int,
    rng: np.random.Generator,
    count: int = 2000,
) -> LogMean:
    """log xi_1 from this one D, with the test rows for the population. It tends to be too low."""
    draws = fitted.draws(rng.standard_normal((count, fitted.mean.size)))
    population = np.asarray(row_losses(model, test, draws)).mean(1)
    requests = [rows.take(rng.choice(len(rows.y), m, replace=False)) for _ in range(count // 20)]
    erased = [
        row_losses(model, *pair).sum(1)
        for pair in zip(requests, np.split(np.asarray(draws), len(requests)), strict=True)
    ]
    return log_mean_exp(m * population + np.concatenate(erased))


def estimated_eubo_bound(
    model: Model, loss: Certificate, xi: LogMean | None, m: int, confidence: float
) -> Certificate:
    """(11) term by term, from a method's information loss. With an estimated xi it is no bound."""
    certificate = Certificate(
        "pac_bayes_11",
        loss.method,
        "estimate",
        POPULATION,
        direction="expected log loss on a new row",
        assumptions=(
            "rows are independent",
            "the request is a uniform sample",
            "xi is finite; sampling underestimates it",
        ),
    )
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
