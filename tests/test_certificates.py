"""Each figure is tested as tight against a closed form or quadrature, and each bound as valid."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
from scipy import special, stats

from avu.certificates.certificate import advantage_limit, attacker_limit
from avu.certificates.exact_posterior import (
    LogMean,
    information_loss,
    kl_bracket,
    log_concave_bound,
    log_evidence,
    log_mean_exp,
)
from avu.certificates.pac_bayes import estimated_eubo_bound, eubo_bound, irm_objective
from avu.certificates.rerun import future_request_bound, kl_from_gradient, kl_to_refit
from avu.core.gaussian import Gaussian
from avu.learners.nuts import Chains, sample_posterior
from avu.learners.variational import Variational
from avu.models.glm import Logistic, Poisson
from avu.models.linear import Linear
from avu.unlearners.gaussian import Cubic, Influence, Newton, Unchanged
from tests.problems import CONJUGATE, MODELS, erasure, random_network, simulate, textbook_kl

pytestmark = pytest.mark.usefixtures("float64")


def within_confidence(failures, trials, confidence=0.95):
    """False only if so many failures would be a one-in-a-thousand event for a valid bound."""
    return stats.binom.sf(failures - 1, trials, 1 - confidence) > 1e-3


class Grid:
    """The exact posterior of a two-parameter logistic model, by quadrature."""

    def __init__(self, retraining):
        axis = np.linspace(-7, 7, 141)
        self.points = np.asarray(
            retraining.fit.posterior.draws(np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2))
        )
        self.cell = 0.01 / np.sqrt(np.linalg.det(retraining.fit.posterior.precision))
        rows = retraining.rows.take(retraining.rows.weight > 0)
        joint = special.log_expit(self.points @ (rows.x.T * (2 * rows.y - 1))).sum(
            1
        ) + stats.norm.logpdf(self.points).sum(1)
        self.log_density = joint - special.logsumexp(joint) - np.log(self.cell)

    def kl(self, q, both_ways=False):
        log_q = stats.multivariate_normal(q.mean, np.linalg.inv(q.precision)).logpdf(self.points)
        mass = np.exp(log_q) - both_ways * np.exp(self.log_density)
        return float(self.cell * mass @ (log_q - self.log_density))


@pytest.fixture(scope="module")
def small(float64):
    case = erasure(Logistic(), simulate(Logistic(), 40, 2), range(10))
    return case, Grid(case.retraining)


def delta_of(case, q, rng):
    evidence = log_evidence(case.full, rng), log_evidence(case.retraining, rng)
    return information_loss("m", q, case.retraining, case.request.rows, *evidence)


@pytest.mark.parametrize("model", CONJUGATE, ids=lambda model: model.name)
def test_certificates_equal_the_closed_form_on_conjugate_models(model):
    case, rng = erasure(model), np.random.default_rng(0)
    for q in (case.run(method).posterior for method in (Unchanged(), Influence(), Newton())):
        delta = delta_of(case, q, rng)
        for certificate in (
            kl_to_refit("m", q, case.retraining),
            kl_from_gradient("m", q, case.retraining),
            delta,
        ):
            assert certificate.value == pytest.approx(case.kl(q), abs=1e-8)
        terms = delta.terms
        assert delta.kind == "exact"
        assert terms["regularising"] == pytest.approx(
            textbook_kl(q, case.full.fit.posterior), abs=1e-8
        )
        assert terms["forgetting"] + terms["regularising"] - terms[
            "log_predictive"
        ] == pytest.approx(delta.value, abs=1e-8)
        assert (
            case.kl(q) - 1e-8
            <= log_concave_bound("m", q, case.retraining, rng, 0.95).value
            <= 2.2 * case.kl(q) + 1e-8
        )
    assert abs(delta.value) < 1e-8  # the Newton step is the optimal rule here


def test_information_loss_and_the_bracket_match_quadrature(small):
    (case, grid), rng = small, np.random.default_rng(0)
    model, _, prior, rows, refit = case.retraining
    chains = sample_posterior(model, prior, rows, refit.posterior, 2000, 0)
    q = case.statistic.posterior
    delta, (lower, upper) = delta_of(case, q, rng), kl_bracket("m", q, case.retraining, chains, rng)
    assert chains.problem is None and {delta.kind, lower.kind, upper.kind} == {"estimate"}
    for estimate, truth in (
        (delta, grid.kl(q)),
        (lower, grid.kl(q)),
        (upper, grid.kl(q, both_ways=True)),
    ):
        assert abs(estimate.value - truth) < 4 * estimate.standard_error < 0.4 * truth


def test_a_failed_assumption_gives_a_reason_and_no_number(small):
    (case, _), rng = small, np.random.default_rng(0)
    model, _, prior, rows, refit = case.retraining
    q, heavy = refit.posterior, LogMean(0.0, 0.1, 0.9)
    unconverged = case.retraining._replace(fit=Variational(max_passes=1).fit(model, prior, rows))
    withheld = {
        "did not converge": attacker_limit(kl_to_refit("m", q, unconverged)),
        "R-hat": kl_bracket(
            "m", q, case.retraining, sample_posterior(model, prior, rows, q, 20, 0), rng
        )[1],
        "not run": kl_bracket("m", q, case.retraining, Chains(None, "not run"), rng)[1],
        "not log-concave": log_concave_bound(
            "m", q, case.retraining._replace(model=Linear()), rng, 0.95
        ),
        "not bounded": log_concave_bound(
            "m", q, case.retraining._replace(model=Poisson()), rng, 0.95
        ),
        "k = 0.90": information_loss("m", q, case.retraining, rows, heavy, heavy),
        "k = nan": information_loss(
            "m", q, case.retraining, rows, heavy._replace(pareto_k=np.nan), heavy
        ),
        "needs 59": future_request_bound("m", [0.1] * 58, "requests", 0.95),
    }
    for reason, certificate in withheld.items():
        assert certificate.value is None and reason in certificate.withheld


def test_the_tail_diagnostic_tells_heavy_weights_from_light_ones():
    exponential = np.random.default_rng(0).exponential(size=20_000)
    assert (
        log_mean_exp(1.2 * exponential).pareto_k
        > 0.7
        > log_mean_exp(0.35 * exponential).pareto_k
        > 0.05
    )
    assert log_mean_exp(np.full(100, 2.0)) == pytest.approx((2.0, 0.0, -1.0))


@pytest.mark.parametrize("model", MODELS[:4], ids=lambda model: model.name)
def test_gradient_estimates_are_tight_for_small_kls(model):
    checked = 0
    for seed in range(6):
        rows = simulate(model, seed=seed)
        case = erasure(model, rows, np.argsort(rows.x[:, 1])[:20] if seed % 2 else range(20))
        for q in (case.run(method).posterior for method in (Influence(), Newton(), Cubic())):
            if (truth := case.kl(q)) < 0.1:
                checked += 1
                assert truth / 4 < kl_from_gradient("m", q, case.retraining).value < 4 * truth
                assert kl_from_gradient("m", q, case.retraining, 8).value == pytest.approx(
                    truth, rel=0.1
                )
    assert checked >= 10


def test_the_log_concave_bound_is_valid_for_random_networks_and_unconverged_fits():
    rng, network, failures, ratios = np.random.default_rng(0), random_network("gaussian"), 0, []
    for seed in range(25):
        case = erasure(Logistic(), simulate(Logistic(), 8, 2, seed), range(2))
        grid, (model, _, prior, rows, _) = Grid(case.retraining), case.retraining
        for trial in range(40):
            if trial % 2:
                start = Gaussian(rng.normal(size=2), 3 * np.eye(2))
                q = Variational(max_passes=2).fit(model, prior, rows, start).posterior
            else:
                last = {
                    name: np.float32(rng.normal(size=w.shape))
                    for name, w in network.parameters["last"].items()
                }
                q = case.run(
                    replace(network, parameters={**network.parameters, "last": last}), "gaussian"
                ).posterior
            ratios.append(log_concave_bound("m", q, case.retraining, rng, 0.95).value / grid.kl(q))
            failures += ratios[-1] < 1
    assert len(ratios) == 1000 and within_confidence(failures, 1000)
    assert min(ratios) < 3  # so a bound several times too small would fail


@pytest.mark.parametrize("count", [59, 200])
def test_the_future_bound_is_valid_and_not_slack(count):
    """The population is every request to one table, served by a network with random weights."""
    rows = simulate(Logistic())
    network = random_network("gaussian", scale=0.3)
    rng = np.random.default_rng(0)
    cases = (erasure(Logistic(), rows, [i]) for i in range(200))
    population = np.array([case.kl(case.run(network, "gaussian").posterior) for case in cases])
    bounds = [
        future_request_bound("m", rng.choice(population, count), "requests", 0.95).value
        for _ in range(1000)
    ]
    failures = sum(np.mean(population <= bound) < 0.95 for bound in bounds)
    assert failures > 0 and within_confidence(failures, 1000)


def test_a_failed_request_makes_the_future_bound_infinite():
    assert future_request_bound("m", [0.1] * 58 + [np.inf], "requests", 0.95).value == np.inf


def test_no_test_beats_the_attacker_limit_and_the_best_comes_close():
    shifts = np.geomspace(1e-3, 20, 1000)
    best = 2 * stats.norm.cdf(shifts / 2) - 1
    limits = np.array([advantage_limit(s**2 / 2) for s in shifts])
    assert (best <= limits).all() and (limits < 1.45 * best).all()
    assert advantage_limit(np.inf) == 1


class Beta(NamedTuple):
    """Beta(a, b) over the probability of a one. The fields may be arrays."""

    a: float
    b: float

    def learn(self, ones, zeros):
        """Bayes' rule."""
        return Beta(self.a + ones, self.b + zeros)

    def unlearn(self, ones, zeros):
        """The optimal deletion rule p(W|D) / p(D_e|W) (information deletion, Theorem 1)."""
        return self.learn(-ones, -zeros)

    def expected_log_likelihood(self, ones, zeros):
        """E[ones log W + zeros log(1 - W)], from E log W = digamma(a) - digamma(a + b)."""
        total = special.digamma(self.a + self.b)
        return ones * (special.digamma(self.a) - total) + zeros * (special.digamma(self.b) - total)

    def log_moment(self, ones, zeros):
        """log E[W^ones (1 - W)^zeros] = log B(a + ones, b + zeros) - log B(a, b)."""
        return special.betaln(self.a + ones, self.b + zeros) - special.betaln(self.a, self.b)

    def kl_divergence(self, other):
        """KL(self || other), since other is self times W^(a' - a) (1 - W)^(b' - b), normalised."""
        gap = (other.a - self.a, other.b - self.b)
        return self.log_moment(*gap) - self.expected_log_likelihood(*gap)


class BernoulliXi(NamedTuple):
    log_finite_terms: float
    diverging_probability: float

    @property
    def log_strict(self):
        return np.inf if self.diverging_probability > 0 else self.log_finite_terms


def bernoulli_xi(rate, n, m, prior):
    """xi_1 = E_{D, D_e} E_{P(W|D)} exp(m L(W) - log p(D_e|W)), summed exactly over the counts.

    The inner expectation is a Beta integral. It diverges when D_r has too few ones or zeros.
    """
    retained, erased = np.ogrid[: n - m + 1, : m + 1]
    log_mass = stats.binom.logpmf(retained, n - m, rate) + stats.binom.logpmf(erased, m, rate)
    posterior = prior.learn(retained + erased, n - retained - erased)
    powers = (-m * rate - erased, -m * (1 - rate) - (m - erased))
    finite = np.minimum(*posterior.learn(*powers)) > 0
    with np.errstate(invalid="ignore"):
        terms = log_mass + posterior.log_moment(*powers)
    return BernoulliXi(
        float(special.logsumexp(terms[finite])), float(np.exp(log_mass[~finite]).sum())
    )


def test_beta_bernoulli_deletion_equals_the_refit_and_its_kl_matches_quadrature():
    full, refit = Beta(1, 2).learn(30, 70), Beta(1, 2).learn(22, 66)
    assert full.unlearn(8, 4) == refit
    q, p = stats.beta(*full), stats.beta(*refit)
    assert full.kl_divergence(refit) == pytest.approx(
        q.expect(lambda w: q.logpdf(w) - p.logpdf(w)), rel=1e-8
    )


def test_the_gibbs_posterior_minimises_the_irm_objective():
    def objective(q):
        return irm_objective(
            -q.expected_log_likelihood(30, 70) / 100, q.kl_divergence(Beta(1, 1)), beta=100
        )

    best = Beta(1, 1).learn(30, 70)
    assert objective(best) == pytest.approx(-special.betaln(31, 71) / 100)
    assert all(
        objective(Beta(best.a + a, best.b + b)) > objective(best)
        for a, b in [(1, 0), (-1, 0), (0, 1), (3, 7)]
    )


def test_the_bernoulli_example():
    full = Beta(1, 1).learn(100, 900)
    q, xi = full.unlearn(10, 90), bernoulli_xi(0.1, 1000, 100, Beta(1, 1))
    eubo = q.expected_log_likelihood(10, 90) + q.kl_divergence(full)
    assert -q.expected_log_likelihood(0.1, 0.9) == pytest.approx(0.326, abs=5e-4)
    assert eubo_bound(eubo, xi.log_finite_terms, 100, 0.05) == pytest.approx(0.82, abs=5e-3)
    assert xi.log_strict == np.inf and 1.5e-29 < xi.diverging_probability < 2.5e-29

    rng = np.random.default_rng(0)
    retained, erased = rng.binomial(900, 0.1, 100_000), rng.binomial(100, 0.1, 100_000)
    w = rng.beta(1 + retained + erased, 1001 - retained - erased)
    sampled = log_mean_exp(-(10 + erased) * np.log(w) - (190 - erased) * np.log1p(-w))
    assert 0.5 < eubo_bound(eubo, sampled.value, 100, 0.05) < 0.7
    assert sampled.pareto_k > 0.7


def test_bound_11_is_valid_with_an_exact_xi():
    prior, rng, rate, n, m = Beta(6, 6), np.random.default_rng(0), 0.3, 40, 4
    xi = bernoulli_xi(rate, n, m, prior)
    retained, erased = rng.binomial(n - m, rate, 1000), rng.binomial(m, rate, 1000)
    full = prior.learn(retained + erased, n - retained - erased)
    assert xi.log_strict < np.inf
    for q in (prior.learn(retained, n - m - retained), Beta(*rng.uniform(1, 50, (2, 1000)))):
        eubo = q.expected_log_likelihood(erased, m - erased) + q.kl_divergence(full)
        failures = (
            -q.expected_log_likelihood(rate, 1 - rate) > eubo_bound(eubo, xi.log_strict, m, 0.05)
        ).sum()
        assert within_confidence(failures, 1000)


def test_bound_11_with_an_estimated_xi_is_an_estimate_and_says_when_it_is_vacuous(small):
    case, _ = small
    delta = delta_of(case, case.run(Cubic()).posterior, np.random.default_rng(0))
    result = estimated_eubo_bound(Logistic(), delta, LogMean(14.0, 0.1, 1.2), 10, 0.95)
    assert (result.kind, result.vacuous, result.terms["xi_pareto_k"]) == ("estimate", True, 1.2)
    assert estimated_eubo_bound(Linear(), delta, LogMean(14.0, 0.1, 1.2), 10, 0.95).value == np.inf
