"""PAC-Bayes bounds: on the test loss, after Jose and Simeone (2021), whose equation numbers these
are, and on the error rate of the classifier that draws its parameters from q.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import numpy as np
from scipy.special import expit, ndtr, rel_entr

from avu.certificates.certificate import POPULATION, Certificate, Retraining
from avu.certificates.exact_posterior import LogMean, log_mean_exp
from avu.core.arrays import PerDraw, PerRow, Positions, Status, Vectors
from avu.core.compilation import compiled
from avu.core.gaussian import Gaussian, compiled_kl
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
    model: Family, fitted: Gaussian, rows: Rows, test: Rows, m: int, rng: np.random.Generator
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
    model: Family, loss: Certificate, xi: LogMean | None, m: int, confidence: float
) -> Certificate:
    """(11) term by term, from a method's information loss."""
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
    """The largest p with kl(rate || p) <= budget, by bisection that rounds upwards."""
    low, high = rate, 1.0
    for _ in range(60):
        middle = (low + high) / 2
        inside = rel_entr(rate, middle) + rel_entr(1 - rate, 1 - middle) <= budget
        low, high = (middle, high) if inside else (low, middle)
    return high if np.isfinite(budget + rate) else 1.0


def maurer_bound(error: float, kl: float, n: int, delta: float) -> float:
    """risk <= klinv(error, (KL + log(2 sqrt(n) / delta)) / n), for n >= 8 (Maurer 2004)."""
    return general_bound(
        kl, np.log(2 * np.sqrt(n)), delta, lambda total: kl_inverse(error, total / n)
    )


def holdout_bound(error: float, n: int, delta: float) -> float:
    """risk <= klinv(error, log(1 / delta) / n), on rows that q never saw (Hoeffding 1963)."""
    return kl_inverse(error, -np.log(delta) / n)


def sampled_error_bound(error: float, count: int, delta: float) -> tuple[float, float]:
    """Bound an error rate from `count` samples, at a fifth of `delta`. Also returns the rest."""
    return kl_inverse(error, np.log(2 / (0.2 * delta)) / count), 0.8 * delta


def betting_bound(stake: float, loss: float, budget: float) -> float:
    """E X <= (1 - exp(-loss - budget)) / s, where loss is the mean of -log(1 - s X) over n rows.

    For X <= 1 and a fixed stake s in (0, 1), prod(1 - s X) has mean (1 - s E X)^n. So (6) holds
    with xi = 1, and budget = (KL + log(1 / delta)) / n. For X in {0, 1} it is Catoni's bound.
    """
    return float(-np.expm1(-loss - budget) / stake) if np.isfinite(loss + budget) else 1.0


def mean_bound(samples: np.ndarray, delta: float) -> float:
    """An upper bound on E X from independent samples of X <= 1. It is tight if they vary little."""
    budget = np.log(len(STAKES) / delta) / len(samples)
    return min(betting_bound(s, -np.log1p(-s * samples).mean(), budget) for s in STAKES)


def blank_bound(name: str, method: str, of: str, confidence: float, *needs: str) -> Certificate:
    """For the error rate `of` some classifier on new rows, as yet without a value."""
    bound = Certificate(name, method, "bound", POPULATION, f"error rate of {of}", "new rows")
    assumptions = ("rows are independent draws from one population", *needs)
    return replace(bound, confidence=confidence, assumptions=assumptions)


def gibbs_error(
    model: Family, q: Gaussian, rows: Rows, delta: float, rng: np.random.Generator
) -> tuple[float, float]:
    """An upper bound on q's error rate on these rows, and what is left of `delta`.

    For two classes it is mean Phi(-y m.x / sqrt(x' S x)) exactly. For more, it is bounded from
    independent pairs of a draw and a row.
    """
    if model.target == "binary":
        mean, variance = jax.device_get(predictor_moments(q.mean, q.covariance, rows))
        return float(ndtr((1 - 2 * rows.y) * mean / np.sqrt(variance)).mean()), delta
    count = 20_000  # chosen by hand, so that sampling adds little to the bound
    sample = rows.take(rng.integers(len(rows.y), size=count))
    draws = np.asarray(q.draws(rng.standard_normal((count, q.mean.size))))
    guesses = np.asarray(_likeliest(model, sample, draws))
    return sampled_error_bound((guesses != sample.y).mean(), count, delta)


@compiled(0)
def _likeliest(model: Family, rows: Rows, draws: Vectors) -> PerRow:
    """Each row's likeliest class under its own draw."""
    singly = rows.each(lambda part: part[:, None])
    return jax.vmap(class_losses, (None, 0, 0))(model, singly, draws)[:, 0].argmin(1)


@dataclass(frozen=True)
class RiskBounds:
    """`scaling` took the raw columns to the present ones. A prior must not depend on it,
    because it has seen every row. `selected` counts erased rows that were chosen by their values.
    """

    retraining: Retraining
    scaling: Scaling
    standardize: bool
    prior_scale: float
    selected: int
    confidence: float
    seed: int = 0

    def data_free(self, method: str, q: Gaussian) -> Certificate:
        centred = "the prior is centred at zero on the raw columns"
        certificate = self._blank("risk_data_free_prior", method, centred)
        if certificate.withheld:
            return certificate
        model, rows = self.retraining.model, self._retained
        to_raw = model.reparametrisation(self.scaling.inverse())
        priors = (to_raw.pull_back(Gaussian.isotropic(q.mean.size, s)) for s in _PRIOR_SCALES)
        kl = min(float(compiled_kl(q, prior)) for prior in priors) + np.log(len(_PRIOR_SCALES))
        error, delta = gibbs_error(model, q, rows, 1 - self.confidence, self._rng)
        # Rows chosen by their values leave a biased sample, so each of them counts as an error.
        n = len(rows.y) + self.selected
        error = (error * len(rows.y) + self.selected) / n
        bound = maurer_bound(error, kl, n, delta)
        return certificate.at(bound, self._guessing, error=error, kl=kl, rows=n)

    def learnt(self, method: str, q: Gaussian) -> list[Certificate]:
        """The bound with a prior fitted to some retained rows, and that prior's hold-out bound."""
        own = self._blank("risk_learnt_prior", method, UNBIASED)
        direction = "error rate of one draw from the learnt prior, not from the unlearned model"
        pair = own, replace(own, name="risk_holdout_of_prior", direction=direction)
        if own.withheld or self.selected:
            reason = own.withheld or "the erased rows may have been chosen by their values"
            return [certificate.withhold(reason) for certificate in pair]
        model, padded = self.retraining.model, self.retraining.rows
        present = self._rng.permutation(np.flatnonzero(padded.weight))
        seen, scored = np.split(present, [math.ceil(_PRIOR_SHARE * len(present))])
        prior = self._learnt_prior(seen, math.sqrt(len(present) / len(seen)))
        if prior is None:
            return [bound.withhold("the prior's own fit did not converge") for bound in pair]
        rows, kl = padded.take(scored), float(compiled_kl(q, prior))
        error, delta = gibbs_error(model, q, rows, 1 - self.confidence, self._rng)
        bound = maurer_bound(error, kl, len(scored), delta)
        own = own.at(bound, self._guessing, error=error, kl=kl, rows=len(scored))
        return [own, self._holdout(pair[1], prior, rows)]

    def _learnt_prior(self, seen: Positions, copies: float) -> Gaussian | None:
        """A forecast of the whole fit from the `seen` rows alone.

        Counted once, they are shrunk more than the whole fit is. Counted for all the rows, they
        are overfitted. `copies` lies between, and (copies - 1) S H S undoes its false confidence.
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

    def holdout(self, method: str, q: Gaussian, test: Rows) -> Certificate:
        certificate = self._blank("risk_holdout", method, "the test rows played no part in the fit")
        if not len(test.y):
            return certificate.withhold("there are no test rows")
        return certificate if certificate.withheld else self._holdout(certificate, q, test)

    def _holdout(self, certificate: Certificate, q: Gaussian, rows: Rows) -> Certificate:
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
