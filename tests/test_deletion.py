"""The theorems of the deletion paper, and per-request variational unlearning."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.special import logsumexp
from scipy.stats import multivariate_normal, norm

import avu
from avu.core.averages import smooth
from avu.core.gaussian import Gaussian, renyi_divergence
from avu.core.rows import Rows
from avu.models.automatic import expected_whole
from avu.models.family import Family
from avu.models.glm import Poisson
from avu.models.linear import KnownNoiseLinear
from avu.models.model import total_loss
from avu.statistics.curvature import Dense
from avu.statistics.state import State
from avu.unlearners.per_request import Importance, PerRequestEubo, ReverseKl
from avu.unlearners.unlearner import Request
from tests.problems import erasure, simulate

pytestmark = [
    pytest.mark.usefixtures("float64"),
    pytest.mark.filterwarnings("ignore::avu.AvuWarning"),
]
AXIS = np.linspace(-12, 14, 2601)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 2**16), st.floats(0.1, 3))
def test_the_theorems_hold_for_any_loss_and_temperature(seed, beta):
    rng = np.random.default_rng(seed)
    first, second, kept, start, other = 3 * rng.normal(size=(5, 7, 9))
    prior = avu.Grid.over([np.arange(7), np.arange(9)], start)
    learned = prior.learn(first + second + kept, beta)
    refit = start - beta * kept - logsumexp(start - beta * kept)
    optimal = learned.unlearn(first + second, beta)
    np.testing.assert_allclose(optimal.log_mass, refit, atol=1e-9)
    for order in ((first, second), (second, first)):
        stepwise = learned.unlearn(order[0], beta).unlearn(order[1], beta)
        np.testing.assert_allclose(stepwise.log_mass, refit, atol=1e-9)
    np.testing.assert_allclose(optimal.unlearn(kept, beta).log_mass, prior.log_mass, atol=1e-9)
    predictive = logsumexp(refit - beta * (first + second))
    assert learned.log_predictive(first + second, beta) == pytest.approx(predictive)
    assert learned.information_loss(optimal, first + second, beta) == pytest.approx(0, abs=1e-9)
    q = avu.Grid.over(prior.axes, other)
    kl = (q.mass * (q.log_mass - refit)).sum()
    assert learned.information_loss(q, first + second, beta) == pytest.approx(kl)


@pytest.mark.parametrize("alpha", [0.6, 1.5])
def test_a_renyi_update_is_the_minimum_and_deleting_by_it_is_not_retraining(alpha):
    prior, (erased, kept) = (
        avu.Grid.over([np.arange(6)], 0.0),
        np.random.default_rng(0).random((2, 6)),
    )

    def objective(logits):
        q = np.exp(logits - logsumexp(logits))
        return q @ (erased + kept) + np.log((q**alpha * 6 ** (alpha - 1)).sum()) / (alpha - 1)

    learned, best = (
        prior.learn(erased + kept, alpha=alpha),
        minimize(objective, np.zeros(6), tol=1e-10).x,
    )
    np.testing.assert_allclose(learned.mass, np.exp(best - logsumexp(best)), atol=1e-5)
    gap = learned.unlearn(erased, alpha=alpha).mass - prior.learn(kept, alpha=alpha).mass
    assert np.abs(gap).sum() > 1e-3


@pytest.mark.parametrize("alpha", [0.5, 1, 1.5])
def test_the_renyi_divergence_of_gaussians_matches_quadrature(alpha):
    q, p = (avu.Grid.over([AXIS], norm(*pair).logpdf(AXIS)) for pair in ((0.3, 0.8), (1, 1.2)))
    value = renyi_divergence(
        np.array([0.3]), np.array([[0.8]]), Gaussian(np.ones(1), np.eye(1) / 1.44), alpha
    )
    assert float(value) == pytest.approx(q.divergence(p, alpha))


@dataclass(frozen=True)
class Bimodal(Family):
    """Takes N(0, 1) to the equal mixture of N(0, 1) and N(2, 1)."""

    name = "bimodal"

    def losses(self, parameters, rows):
        return 3 - jax.nn.softplus(2 * parameters[0] - 2) * jnp.ones(len(rows.y))

    def expected_loss(self, mean, covariance, rows):
        return expected_whole(lambda at: total_loss(self, rows, at), mean, covariance).moments.value


def unlearn_bimodal(method):
    prior, rows = Gaussian.isotropic(1, 1.0), Rows.of(np.ones((1, 1)), np.zeros(1))
    statistic = State(np.array(2.0), prior, Dense(np.eye(1) / 1.394**2), np.ones(1), None, 1.0)
    _, result = method.unlearn(Bimodal(), statistic, Request(rows, prior))
    assert result.status == 0
    return float(result.posterior.mean[0]), float(result.posterior.precision[0, 0]) ** -0.5


def test_the_published_bimodal_values():
    from avu.learners.variational import Variational

    q = (
        Variational()
        .fit(Bimodal(), Gaussian.isotropic(1, 1.0), Rows.of(np.ones((1, 1)), np.zeros(1)))
        .posterior
    )
    assert (float(q.mean[0]), float(q.precision[0, 0]) ** -0.5) == pytest.approx(
        (1, 1.394), abs=0.002
    )
    assert unlearn_bimodal(PerRequestEubo()) == pytest.approx((0.064, 1.010), abs=0.002)
    assert unlearn_bimodal(ReverseKl()) == pytest.approx((0.058, 1.027), abs=0.002)


def test_the_adjusted_likelihood_matches_quadrature():
    axis = np.linspace(-10, 10, 200_001)
    fitted = norm(1, 1.394).logpdf(axis)
    loss = np.where(fitted - fitted.max() > np.log(0.1), 3 - np.logaddexp(0, 2 * axis - 2), 0)

    def eubo(point):
        log_q = norm(*point).logpdf(axis)
        return np.exp(log_q) @ (log_q - fitted - loss) * 1e-4

    best = minimize(eubo, [1, 1.3], method="Nelder-Mead").x
    assert unlearn_bimodal(PerRequestEubo(threshold=0.1)) == pytest.approx(best, abs=0.005)
    weights = np.exp(fitted + loss - logsumexp(fitted + loss))
    moments = weights @ axis, np.sqrt(weights @ axis**2 - (weights @ axis) ** 2)
    assert unlearn_bimodal(ReverseKl(0.1)) == pytest.approx(moments, abs=0.005)


def test_on_a_conjugate_model_each_rule_gives_its_projection_of_the_refit():
    case = erasure(KnownNoiseLinear(0.7), index=range(60))
    truth = case.retraining.fit.posterior
    assert case.kl(case.run(Importance(), "gaussian").posterior) < 1e-10
    forward, reverse = (
        case.run(method(family="diagonal"), "gaussian").posterior
        for method in (PerRequestEubo, ReverseKl)
    )
    np.testing.assert_allclose(forward.mean, truth.mean, atol=1e-6)
    np.testing.assert_allclose(forward.precision, np.diag(np.diag(truth.precision)), rtol=1e-4)
    np.testing.assert_allclose(reverse.covariance, np.diag(np.diag(truth.covariance)), atol=1e-12)


@pytest.mark.parametrize("size", [3, 8])
def test_automatic_derivatives_match_the_closed_form(size):
    model, rows = Poisson(), simulate(Poisson(), d=size)
    at = np.full(size, 0.1), 0.003 * (np.eye(size) + 0.3)
    found = jax.jit(lambda: expected_whole(lambda w: total_loss(model, rows, w), *at))()
    for own, exact in zip(
        (*found.moments, found.higher.third),
        (*model.moments(*at, rows), model.higher(*at, rows).third),
        strict=True,
    ):
        assert np.linalg.norm(own - exact) < (1e-5 if size == 3 else 0.03) * np.linalg.norm(exact)


def test_a_nan_or_a_heavy_tail_is_never_reliable_and_nearly_constant_weights_are():
    rng = np.random.default_rng(0)
    assert not smooth(np.r_[np.nan, np.zeros(999)]).reliable
    heavy = smooth(rng.exponential(1.6, 4000))
    assert heavy.pareto_k > 0.7 and not heavy.reliable
    assert smooth(1e-9 * rng.standard_cauchy(4000)).reliable
    assert smooth(rng.normal(3, 0.5, 4000)).log_mean == pytest.approx(3.125, abs=0.04)


@pytest.fixture(scope="module")
def series():
    rng, y = np.random.default_rng(1), np.zeros(60)
    for t in range(2, 60):
        y[t] = 0.9 * y[t - 1] - 0.3 * y[t - 2] + rng.normal()
    return pd.DataFrame({"year": np.arange(1900, 1960), "y": 5 + y})


def series_log_likelihood(table, parameters):
    """From the joint Gaussian of the whole series, with the absent years' rows left out."""
    level, first, second, log_sigma = parameters
    steps = (table.year - table.year.min()).to_numpy()
    n = steps.max() + 1
    root = (
        np.exp(log_sigma)
        * np.linalg.inv(np.eye(n) - first * np.eye(n, k=-1) - second * np.eye(n, k=-2))[steps]
    )
    return multivariate_normal(np.full(len(steps), level), root @ root.T).logpdf(table.y)


@pytest.mark.parametrize("erased", [[20], [0], [59], [20, 22, 23, 40]])
def test_the_dependent_rule_is_right_where_the_naive_one_is_wrong(series, erased):
    from avu.store.recognition import recognise
    from avu.store.series import changed_terms

    table = series.drop(index=25)
    ledger = avu.fit(table, "y", "year", "ar2", standardize=False)._ledger
    leaving, staying = table.loc[erased], table.drop(index=erased)
    gone = recognise(ledger, avu.read_table(leaving)).rows
    terms, _ = changed_terms(ledger, gone, [avu.read_table(staying)])
    naive, misses = terms.take(slice(len(erased))), []
    for point in np.random.default_rng(0).normal([5, 0.7, -0.2, 0], 0.2, (3, 4)):
        truth = series_log_likelihood(staying, point) - series_log_likelihood(table, point)
        assert float(total_loss(ledger.snapshot.preprocessor.model, terms, point)) == pytest.approx(
            truth
        )
        misses.append(abs(total_loss(ledger.snapshot.preprocessor.model, naive, point) - truth))
    assert (max(misses) > 0.01) == (erased != [59])


@pytest.mark.usefixtures("unmasked")
def test_erasing_from_a_series_asks_for_its_neighbours_and_matches_the_refit(series):
    model = avu.fit(series, "y", "year", "ar2")
    with pytest.raises(avu.InputError, match="year 1918, 1919, 1921, 1922;"):
        model.forget(series[20:21])
    refit = avu.fit(series.drop(index=20), "y", "year", "ar2").posterior
    before = np.abs(model.posterior.mean - refit.mean).max()
    receipt = model.forget(series[20:21], neighbours=series.loc[[18, 19, 21, 22]])
    assert "read 4 neighbouring rows" in " ".join(receipt.notes)
    assert np.abs(model.posterior.mean - refit.mean).max() < before / 30
    assert model.n_rows == 59


def test_a_deletion_for_cross_validation_leaves_the_rest_of_the_series(series):
    from avu.crossval.folds import Deletions
    from avu.store.fitting import prepare
    from avu.store.settings import Settings
    from avu.tables.inference import Roles

    settings = Settings("ar2", 1.0, False, "auto")
    frame, _, (raw,) = prepare([avu.read_table(series)], Roles("y", "year"), "ar2", settings)
    parts, point = (
        [np.array([0]), np.array([7, 9]), np.arange(50, 60)],
        np.array([5, 0.7, -0.2, 0.1]),
    )
    deletions = Deletions.of(frame, raw, parts)
    for i, part in enumerate(parts):
        truth = series_log_likelihood(series.drop(index=part), point)
        assert -float(total_loss(frame.model, deletions.retained(i), point)) == pytest.approx(truth)
        change = float(total_loss(frame.model, deletions.changes([i]).take(0), point))
        assert change == pytest.approx(truth - series_log_likelihood(series, point))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"id": None}, "time steps as its ID"),
        ({"model": "ar40"}, "past the limit"),
        ({"id": "half"}, "distinct whole"),
    ],
)
def test_a_series_needs_whole_time_steps(series, change, message):
    with pytest.raises(avu.InputError, match=message):
        avu.fit(
            series.assign(half=series.year / 2),
            **{"target": "y", "id": "year", "model": "ar2", **change},
        )
