"""PAC-Bayes bounds on an unlearned model's test loss, and on its error rate.

The error rate, or risk, is that of the Gibbs classifier, which draws its parameters from the
posterior q. L is the loss on the population and Lhat that on the training rows. A bound holds with
probability 1 - delta over the rows. Equation numbers are those of the reference.

References:
    Jose and Simeone (2021), A unified PAC-Bayesian framework for machine unlearning via information
    risk minimization.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import numpy as np
from scipy.special import expit, ndtr, rel_entr

from avu.certificates.certificate import POPULATION, Certificate, Retraining
from avu.certificates.exact_posterior import LogMean, log_mean_exp
from avu.certificates.monte_carlo import Unlearned, divergence, draws_of
from avu.core.arrays import PerDraw, PerRow, Positions, Status, Vectors
from avu.core.compilation import compiled
from avu.core.gaussian import Gaussian
from avu.core.rows import Rows, Scaling
from avu.models.coding import scaling_of
from avu.models.family import Family, class_losses
from avu.models.glm import predictor_moments
from avu.models.model import row_losses

# Chosen by hand: the draws that estimate xi, and the requests that they are shared among.
_DRAWS, _REQUESTS = 2000, 100
# Fixed before any row is seen. Choosing among G stakes costs log G.
STAKES = expit(np.linspace(-4, 3, 15))
# Both were chosen by hand, before any row is seen. Choosing among G priors costs log G.
_PRIOR_SCALES = tuple(10.0 ** np.arange(-3, 3.5, 0.5))
_PRIOR_SHARE = 0.3
# Maurer's (2004) bound needs this many.
_MIN_ROWS = 8
UNBIASED = "the erased rows were not chosen by their values"


def general_bound(
    kl: float, log_xi: float, delta: float, inverse: Callable[[float], float]
) -> float:
    """Evaluates the general PAC-Bayes bound, equation (6).

    For a convex F, a quantity A(D, W) and a prior Q, it holds for all posteriors P at once that

        F(E_P A) <= KL(P || Q) + log(xi / delta),    where xi = E_D E_Q exp F(A).

    Args:
        kl: KL(P || Q), in nats.
        log_xi: log xi, or an upper bound on it.
        delta: The probability that the bound fails.
        inverse: Solves the inequality for E_P A, given its right-hand side.

    Returns:
        The bound on E_P A.
    """
    return inverse(kl + log_xi - np.log(delta))


def irm_objective(training_loss: float, kl: float, beta: float) -> float:
    """Evaluates the objective of information risk minimisation, equation (7).

        E_P Lhat + KL(P || Q) / beta

    Among all P, the Gibbs posterior with the prior Q and the inverse temperature beta minimises it.
    """
    return training_loss + kl / beta


def eubo_bound(eubo: float, log_xi: float, m: int, delta: float) -> float:
    """Bounds the expected log loss on a new row by the EUBO, as in equation (11).

        E L(W) <= (EUBO + log(xi_1 / delta)) / m

    Args:
        eubo: The evidence upper bound, E_q log p(D_e | W) + KL(q || p(W | D)).
        log_xi: log xi_1, which `estimate_xi` defines.
        m: The number of erased rows D_e, which must be a uniform sample of the table D.
        delta: The probability that the bound fails.
    """
    return general_bound(eubo, log_xi, delta, lambda total: total / m)


def estimate_xi(
    model: Family, fitted: Gaussian, rows: Rows, test: Rows, m: int, rng: np.random.Generator
) -> LogMean:
    """Estimates the constant log xi_1 of equation (11) by sampling. It tends to be too low.

        xi_1 = E_{D, D_e} E_{p(W | D)} exp(m L(W) - log p(D_e | W))

    The average is over requests and draws, but for this one table D.

    Args:
        model: The likelihood.
        fitted: The fit to D, which stands for p(W | D).
        rows: D, without padding.
        test: Rows that stand for the population in L.
        m: The number of rows in a request.
        rng: For the draws and the requests.
    """
    draws = np.asarray(fitted.draws(rng.standard_normal((_DRAWS, fitted.mean.size))))
    population = np.asarray(row_losses(model, test, draws)).mean(1)
    erased = [
        row_losses(model, rows.take(rng.choice(len(rows.y), m, replace=False)), share).sum(1)
        for share in np.split(draws, _REQUESTS)
    ]
    return log_mean_exp(m * population + np.concatenate(erased))


def loss_estimate(name: str, method: str, *assumptions: str) -> Certificate:
    """Returns the certificate for equation (11) or (13), as yet without a value.

    Its kind is "estimate", since with an estimated xi neither equation gives a bound.
    """
    direction = "expected log loss on a new row"
    assumptions += ("the request is a uniform sample", "xi is finite; sampling underestimates it")
    return Certificate(name, method, "estimate", POPULATION, direction, assumptions=assumptions)


def estimated_eubo_bound(
    model: Family, loss: Certificate, xi: LogMean | None, m: int, confidence: float
) -> Certificate:
    """Evaluates equation (11) for a method, with an estimated xi, and reports each term.

    Args:
        model: The likelihood.
        loss: The method's `information_loss`, whose terms give the EUBO.
        xi: From `estimate_xi`, or None if there are no test rows or the request is not uniform.
        m: The number of erased rows.
        confidence: 1 - delta.

    Returns:
        An estimate, which is marked as vacuous if it is no better than guessing a class. It is
        infinite for a continuous target, and withheld if `xi` or `loss` is missing.
    """
    certificate = loss_estimate("pac_bayes_11", loss.method, "rows are independent")
    if xi is None:
        return certificate.withhold("it needs test rows and a uniform request")
    if loss.value is None:
        return certificate.withhold(str(loss.withheld))
    if model.target in ("real", "positive"):
        return certificate.at(np.inf, log_xi=np.inf)  # xi_1 diverges for an unbounded density
    forgetting, regularising = loss.terms["forgetting"], loss.terms["regularising"]
    guessing = np.log(model.n_labels) if model.target != "count" else np.inf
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


def lagrangian_bound(
    method: str, loss: float, kl: float, beta: float, gaps: PerDraw, classes: int, confidence: float
) -> Certificate:
    """Estimates the bound that the forgetting Lagrangian FL puts on the test loss, term by term.

        (13)    E L(W) <= FL(U, 1 / beta) + log(xi_2 / delta) / beta,

    where xi_2 = E exp(beta (L(W) - Lhat(W | D_r))) under the noised, retrained network.

    Args:
        method: The name of the scrub.
        loss: Its mean loss on the retained rows.
        kl: Its information, in nats.
        beta: The inverse of the Lagrangian's lambda.
        gaps: Draws of L - Lhat, with test rows for the population. They understate xi_2.
        classes: How many there are. The result is vacuous from the loss of a uniform guess.
        confidence: 1 - delta.

    Returns:
        A figure whose kind is "estimate".
    """
    xi = log_mean_exp(beta * np.asarray(gaps, np.float64))
    return loss_estimate("pac_bayes_13", method).at(
        general_bound(kl, xi.value, 1 - confidence, lambda total: loss + total / beta),
        vacuous_from=np.log(classes),
        training_loss=loss,
        information=kl,
        beta=beta,
        log_xi=xi.value,
        log_inverse_delta=-np.log1p(-confidence),
        xi_pareto_k=xi.pareto_k,
    )


def kl_inverse(rate: float, budget: float) -> float:
    """Inverts the KL between two Bernoulli distributions, by bisection.

    Args:
        rate: An observed rate, from 0 to 1.
        budget: The largest divergence allowed, in nats.

    Returns:
        The largest p with KL(Bernoulli(rate) || Bernoulli(p)) <= budget, rounded up. It is 1 if
        either argument is not finite.
    """
    low, high = rate, 1.0
    for _ in range(60):
        middle = (low + high) / 2
        inside = rel_entr(rate, middle) + rel_entr(1 - rate, 1 - middle) <= budget
        low, high = (middle, high) if inside else (low, middle)
    return high if np.isfinite(budget + rate) else 1.0


def maurer_bound(error: float, kl: float, n: int, delta: float) -> float:
    """Bounds the risk of a posterior q by Maurer's PAC-Bayes bound.

        risk <= kl_inverse(error, (KL + log(2 sqrt(n) / delta)) / n)

    Args:
        error: The mean loss of q on the rows, for a loss from 0 to 1.
        kl: KL(q || prior), for a prior that does not depend on those rows.
        n: The number of independent rows, which must be at least 8.
        delta: The probability that the bound fails.

    References:
        Maurer (2004), A Note on the PAC Bayesian Theorem.
    """
    log_xi = np.log(2 * np.sqrt(n))
    return general_bound(kl, log_xi, delta, lambda total: kl_inverse(error, total / n))


def holdout_bound(error: float, n: int, delta: float) -> float:
    """Bounds the risk from the error rate on n independent rows that the model never saw.

    With probability 1 - delta,

        risk <= kl_inverse(error, log(1 / delta) / n).

    References:
        Hoeffding (1963), Probability inequalities for sums of bounded random variables.
    """
    return kl_inverse(error, -np.log(delta) / n)


def betting_bound(stake: float, loss: float, budget: float) -> float:
    """Bounds the mean of a variable X <= 1 by a PAC-Bayes bound with a fixed stake s.

        E X <= (1 - exp(-loss - budget)) / s

    Over n independent rows, prod(1 - s X) has the mean (1 - s E X)^n. So equation (6) holds with xi
    = 1. For X in {0, 1} this is Catoni's bound.

    Args:
        stake: s, in (0, 1). It must be chosen before the rows are seen.
        loss: The mean of -log(1 - s X) over the rows.
        budget: (KL + log(1 / delta)) / n.

    Returns:
        The bound, or 1 if `loss` or `budget` is not finite.
    """
    return float(-np.expm1(-loss - budget) / stake) if np.isfinite(loss + budget) else 1.0


def mean_bound(samples: np.ndarray, delta: float) -> float:
    """Bounds E X from above, with probability 1 - delta, from independent samples of X <= 1.

    It is the least `betting_bound` over `STAKES`, with delta shared among them. It is tight if the
    samples vary little.
    """
    budget = np.log(len(STAKES) / delta) / len(samples)
    return min(betting_bound(s, -np.log1p(-s * samples).mean(), budget) for s in STAKES)


def blank_bound(name: str, method: str, of: str, confidence: float, *needs: str) -> Certificate:
    """Returns the certificate for a bound on an error rate on new rows, as yet without a value.

    Args:
        name, method, confidence: As in `Certificate`.
        of: Words for the classifier whose error rate it is.
        needs: Its assumptions, besides that rows are independent draws from one population.
    """
    bound = Certificate(name, method, "bound", POPULATION, f"error rate of {of}", "new rows")
    assumptions = ("rows are independent draws from one population", *needs)
    return replace(bound, confidence=confidence, assumptions=assumptions)


def gibbs_error(
    model: Family, q: Unlearned, rows: Rows, delta: float, rng: np.random.Generator
) -> tuple[float, float]:
    """Bounds the error rate on some rows of the classifier that draws its parameters from q.

    For two classes, with q = N(m, S) and labels y = +-1, the rate is exactly

        mean Phi(-y m.x / sqrt(x' S x)).

    For more classes or any other q, it is bounded from independent pairs of a draw and a row, which
    spends a fifth of `delta`.

    Args:
        model, q: The classifier, and the distribution of its parameters.
        rows: The rows to score, without padding, since their weights are ignored.
        delta: The failure probability allowed for this bound and a later one together.
        rng: For the pairs.

    Returns:
        The rate or its upper bound, and what is left of `delta`.
    """
    if model.target == "binary" and isinstance(q, Gaussian):
        mean, variance = jax.device_get(predictor_moments(q.mean, q.covariance, rows))
        return float(ndtr((1 - 2 * rows.y) * mean / np.sqrt(variance)).mean()), delta
    count = 20_000  # chosen by hand, so that sampling adds little to the bound
    sample = rows.take(rng.integers(len(rows.y), size=count))
    draws = draws_of(q, rng, count)
    guesses = np.asarray(_likeliest(model, sample, draws))
    error = (guesses != sample.y).mean()
    return kl_inverse(error, np.log(2 / (0.2 * delta)) / count), 0.8 * delta


@compiled(0)
def _likeliest(model: Family, rows: Rows, draws: Vectors) -> PerRow:
    """Each row's likeliest class under its own draw."""
    singly = rows.each(lambda part: part[:, None])
    return jax.vmap(class_losses, (None, 0, 0))(model, singly, draws)[:, 0].argmin(1)


@dataclass(frozen=True)
class RiskBounds:
    """Bounds on the error rate, on new rows, of one draw from an unlearned classifier.

    Each method takes the unlearning method's name and its result q. A bound is withheld for a
    regression, or if too few rows remain. It is marked as vacuous if it is no better than guessing.
    If q is not Gaussian its KL to the prior is sampled, so a figure that uses it is an estimate.

    Attributes:
        retraining: The retained rows, with their model and learner.
        scaling: The map from the raw columns to the present ones. It was computed from every row,
            so a PAC-Bayes prior must not depend on it.
        standardize, prior_scale: The settings of the fit, which a learnt prior's fit uses too.
        selected: The number of erased rows that were chosen by their values.
        confidence: The probability with which each bound holds.
        seed: For the split of the rows, and for any sampling.
    """

    retraining: Retraining
    scaling: Scaling
    standardize: bool
    prior_scale: float
    selected: int
    confidence: float
    seed: int = 0

    def data_free(self, method: str, q: Unlearned) -> Certificate:
        """Returns Maurer's bound with a prior that has seen no rows.

        The prior is the best of a fixed list of isotropic Gaussians on the raw columns, and the
        choice is paid for in the KL. Each `selected` row counts as an error.
        """
        centred = "the prior is centred at zero on the raw columns"
        certificate = self._blank("risk_data_free_prior", method, centred)
        if certificate.withheld:
            return certificate
        to_raw = self.retraining.model.reparametrisation(self.scaling.inverse())
        size = self.retraining.prior.mean.size
        priors = (to_raw.pull_back(Gaussian.isotropic(size, scale)) for scale in _PRIOR_SCALES)
        kl = min(divergence(q, prior, self._rng).value for prior in priors)
        kl += np.log(len(_PRIOR_SCALES))
        return self._maurer(certificate, q, self._retained, kl)

    def learnt(self, method: str, q: Unlearned) -> list[Certificate]:
        """Computes Maurer's bound with a prior that is fitted to 30% of the retained rows.

        Returns:
            That bound, which is scored on the other retained rows, and the hold-out bound on them
            for the prior itself. Both are withheld if any erased row was `selected`.
        """
        own = self._blank("risk_learnt_prior", method, UNBIASED)
        direction = "error rate of one draw from the learnt prior, not from the unlearned model"
        pair = own, replace(own, name="risk_holdout_of_prior", direction=direction)
        if own.withheld or self.selected:
            reason = own.withheld or "the erased rows may have been chosen by their values"
            return [certificate.withhold(reason) for certificate in pair]
        padded = self.retraining.rows
        present = self._rng.permutation(np.flatnonzero(padded.weight))
        seen, scored = np.split(present, [math.ceil(_PRIOR_SHARE * len(present))])
        prior = self._learnt_prior(seen, math.sqrt(len(present) / len(seen)))
        if prior is None:
            return [bound.withhold("the prior's own fit did not converge") for bound in pair]
        rows, kl = padded.take(scored), divergence(q, prior, self._rng).value
        return [self._maurer(own, q, rows, kl), self._holdout(pair[1], prior, rows)]

    def _maurer(self, certificate: Certificate, q: Unlearned, rows: Rows, kl: float) -> Certificate:
        error, delta = gibbs_error(self.retraining.model, q, rows, 1 - self.confidence, self._rng)
        # Rows chosen by their values leave a biased sample, so each of them counts as an error.
        n = len(rows.y) + self.selected
        error = (error * len(rows.y) + self.selected) / n
        bound = maurer_bound(error, kl, n, delta)
        if not isinstance(q, Gaussian):
            certificate = replace(certificate, kind="estimate", confidence=None)
        return certificate.at(bound, self._guessing, error=error, kl=kl, rows=n)

    def _learnt_prior(self, seen: Positions, copies: float) -> Gaussian | None:
        """Predicts the fit to all the rows from the `seen` rows alone, or None on failure.

        Counted once, they are shrunk more than the whole fit is. Counted for all the rows, they are
        overfitted. Each is counted `copies` times, which lies between. Adding (copies - 1) S H S to
        the covariance S, for their Hessian H, undoes the false confidence.
        """
        model, learner, prior, padded, _ = self.retraining
        own = Scaling.identity(padded.x.shape[1])
        if self.standardize:
            own = scaling_of(model, self.scaling.inverse().apply(padded.take(seen)))
        to_own = model.reparametrisation(own.relative_to(self.scaling))
        start = to_own.pull_back(Gaussian.isotropic(prior.mean.size, self.prior_scale))
        weight = copies * np.isin(np.arange(len(padded.y)), seen)
        fit = jax.device_get(learner.fit(model, start, padded._replace(weight=weight)))
        if fit.status != Status.OK:
            return None
        mean, precision = fit.posterior
        covariance = np.linalg.inv(precision)
        forecast = (copies - 1) * covariance @ (precision - start.precision) @ covariance
        return Gaussian(mean, np.linalg.inv(covariance + forecast))

    def holdout(self, method: str, q: Unlearned, test: Rows) -> Certificate:
        """Returns `holdout_bound` for q, on test rows that played no part in the fit."""
        certificate = self._blank("risk_holdout", method, "the test rows played no part in the fit")
        if not len(test.y):
            return certificate.withhold("there are no test rows")
        return certificate if certificate.withheld else self._holdout(certificate, q, test)

    def _holdout(self, certificate: Certificate, q: Unlearned, rows: Rows) -> Certificate:
        error, delta = gibbs_error(self.retraining.model, q, rows, 1 - self.confidence, self._rng)
        bound = holdout_bound(error, len(rows.y), delta)
        return certificate.at(bound, self._guessing, error=error, rows=len(rows.y))

    def _blank(self, name: str, method: str, assumption: str) -> Certificate:
        of, fixed = "one draw of the parameters", "the columns were chosen in advance"
        certificate = blank_bound(name, method, of, self.confidence, fixed, assumption)
        if self.retraining.model.target not in ("binary", "classes"):
            return certificate.withhold("the loss of a regression is not bounded")
        if int((1 - _PRIOR_SHARE) * len(self._retained.y)) < _MIN_ROWS:
            return certificate.withhold(f"it needs at least {_MIN_ROWS} scored rows")
        return certificate

    @property
    def _retained(self) -> Rows:
        return self.retraining.rows.take(self.retraining.rows.weight > 0)

    @property
    def _guessing(self) -> float:
        return 1 - 1 / self.retraining.model.n_labels

    @property
    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)
