"""`avu.functional` as a researcher uses it: under their own transformations, in their dtype."""

import doctest

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.flatten_util import ravel_pytree
from scipy import stats

import avu
from avu import functional as F
from avu.core.user_code import load_code
from tests.conftest import ROOT
from tests.problems import customers, simulate, textbook_kl

LOGISTIC = F.model("logistic", 4)
X, Y, *_ = simulate(LOGISTIC.likelihood)
REST = np.arange(200) >= 20


class Normal(avu.Likelihood):
    name = "normal"

    def loss(self, y, predictor):
        return (y - predictor) ** 2 / 2 + np.log(2 * np.pi) / 2

    def mean(self, predictor):
        return predictor


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


def assert_gradient(function, point, rel):
    """Reverse mode under `jit`, against a central difference along a random direction."""
    flat, restore = ravel_pytree(point)
    direction = np.random.default_rng(0).normal(size=flat.size)
    both = jax.jit(jax.value_and_grad(lambda at: function(restore(at))))
    ends = [both(flat + sign * 1e-5 * direction)[0] for sign in (1, -1)]
    assert abs(slope := float(ends[0] - ends[1]) / 2e-5) > 1e-6
    assert both(flat)[1] @ direction == pytest.approx(slope, rel=rel)


def test_the_example_in_its_docstring():
    assert doctest.testmod(F) == (0, 9)


def test_a_conjugate_model_is_learnt_erased_and_added_to_exactly(x64):
    model, y = F.model(Normal(), 4, prior_scale=2.0), X @ np.arange(4.0) + Y
    assert hash(model) == hash(F.model(Normal(), 4, 2.0))

    def exact(weights):
        precision = X.T @ (weights[:, None] * X) + np.eye(4) / 4
        return F.Gaussian(np.linalg.solve(precision, X.T @ (weights * y)), precision)

    state, info = F.learn(model, X, y, REST)
    assert info.status == 0 and textbook_kl(state, exact(1.0 * REST)) < 1e-14
    np.testing.assert_allclose(state.covariance @ state.precision, np.eye(4), atol=1e-12)
    signs = np.r_[-np.ones(20), np.ones(10), np.zeros(10)]
    new, info = F.unlearn(model, state, X[:40], y[:40], signs)
    assert (info.status, new.n_rows) == (0, 190)
    assert textbook_kl(new, exact(REST - np.r_[signs, np.zeros(160)])) < 1e-14


def test_the_eubo_is_the_kl_to_the_refit_plus_the_log_predictive(x64):
    model, y = F.model(Normal(), 4, prior_scale=2.0), X @ np.arange(4.0) + Y
    state, refit = (F.learn(model, X, y, weights)[0] for weights in (np.ones(200), REST))
    spread = X[:20] @ refit.covariance @ X[:20].T + np.eye(20)
    predictive = stats.multivariate_normal(X[:20] @ refit.mean, spread).logpdf(y[:20])
    q = F.Gaussian(refit.mean + 0.05, 1.3 * refit.precision)
    assert F.kl(q, refit) == pytest.approx(textbook_kl(q, refit), rel=1e-10)
    expected = predictive + textbook_kl(q, refit)
    assert F.eubo(model, q, state, X[:20], y[:20]) == pytest.approx(expected, rel=1e-9)


@pytest.mark.filterwarnings("ignore::avu.AvuWarning")
@pytest.mark.usefixtures("unmasked")
def test_a_stored_model_gives_the_same_numbers(x64):
    table = customers().drop(columns="plan").assign(other=lambda t: np.sin(t.age))[:200]
    stored = avu.fit(table, "y", "customer", standardize=False, intercept_scale=1.0)
    x, y = np.c_[np.ones(200), table[["age", "spend", "other"]]], table.y == "yes"
    state, _ = F.learn(LOGISTIC, x, y)
    for rows in (slice(20), slice(20, 40)):
        receipt = stored.forget(table[rows])
        state, info = F.unlearn(LOGISTIC, state, x[rows], y[rows])
        assert textbook_kl(state, stored.posterior) < 1e-11
        assert info.kl_estimate == pytest.approx(receipt.kl_estimate, rel=1e-3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_stream_under_jit_vmap_and_scan_matches_plain_calls(dtype):
    """The streams: ordinary, all padding, adding rows, and erasing too many at once."""
    weights = np.array([1, 0, -1, 1], dtype)[:, None, None] * np.ones((4, 2, 80), dtype)
    weights[:3, :, 10:], weights[3, 1] = 0, 0
    x, y = X.astype(dtype), Y.astype(int)
    requests = x[:160].reshape(2, 80, 4), y[:160].reshape(2, 80)

    @jax.jit
    def streams(x, y):
        def stream(weights):
            step = lambda state, request: F.unlearn(LOGISTIC, state, *request)  # noqa: E731
            return jax.lax.scan(step, F.learn(LOGISTIC, x, y)[0], (*requests, weights))

        return jax.vmap(stream)(weights)

    with jax.enable_x64(dtype == np.float64):
        states, infos = jax.device_get(streams(x, y))
        assert {leaf.dtype for leaf in jax.tree.leaves(states)} == {np.dtype(dtype)}
        assert not infos.status.any() and list(infos.fallback[:, 0] != 0) == [0, 1, 0, 1]
        for i, own in enumerate(weights):
            state = F.learn(LOGISTIC, x, y)[0]
            for request in zip(*requests, own, strict=True):
                state, info = F.unlearn(LOGISTIC, state, *request)
            np.testing.assert_allclose(states.mean[i], state.mean, atol=100 * np.finfo(dtype).eps)
            assert infos.kl_estimate[i, -1] == pytest.approx(
                float(info.kl_estimate), rel=1e-2, abs=1e-9
            )
            refit = F.learn(LOGISTIC, x, y, 1 - np.r_[own.ravel(), np.zeros(40, dtype)])[0]
            assert F.kl(state, refit) < info.kl_estimate < [1e-3, 1e-8, 1e-2, 1][i]


def test_many_fits_at_once_match_single_ones():
    weights = np.stack([np.ones(200), REST])
    states, fits = jax.vmap(lambda w: F.learn(LOGISTIC, X, Y, w))(weights)
    assert not fits.status.any()
    for i, own in enumerate(weights):
        np.testing.assert_allclose(states.mean[i], F.learn(LOGISTIC, X, Y, own)[0].mean, atol=1e-5)


def test_float32_arrays_stay_float32_where_float64_is_allowed(x64):
    x = X.astype(np.float32)
    state, fit = F.learn(LOGISTIC, x, Y)
    new, info = F.unlearn(LOGISTIC, state, x[:20], Y[:20])
    figures = F.kl(new, state), F.eubo(LOGISTIC, new, state, x[:20], Y[:20]), new.covariance
    floats = [leaf for leaf in jax.tree.leaves((fit, new, info, figures)) if leaf.dtype.kind == "f"]
    assert {leaf.dtype for leaf in floats} == {np.dtype(np.float32)}


def test_the_gradients_of_learning_and_of_both_figures(x64):
    def figure(point):
        x, weights, scale = point
        prior = F.Gaussian(np.zeros(4), np.eye(4) / scale**2)
        state, other = (F.learn(LOGISTIC, x, Y, w, prior=prior)[0] for w in (weights, REST))
        third = state.higher.third.sum()
        return F.kl(state, other) + F.eubo(LOGISTIC, other, state, x[:20], Y[:20]) + third

    assert_gradient(figure, (X, 1.0 * (np.arange(200) != 7), 1.5), 1e-6)


def test_the_gradient_of_unlearning_passes_through_the_network(x64):
    state, _ = F.learn(LOGISTIC, X, Y)

    def figure(point):
        new, _ = F.unlearn(LOGISTIC, state, point[0], Y[:20], point[1])
        return new.mean.sum() + new.covariance.sum()

    assert_gradient(figure, (X[:20], np.ones(20)), 1e-6)


def test_the_gradient_at_weight_zero_is_the_influence_function():
    """In float32, where the unused network meets norms of exactly zero."""
    state, _ = F.learn(LOGISTIC, X, Y, statistic="gaussian")
    slopes = jax.jit(jax.grad(lambda w: F.unlearn(LOGISTIC, state, X[:20], Y[:20], w)[0].mean[1]))
    nodes, mass = np.polynomial.hermite_e.hermegauss(30)
    spreads = np.sqrt(np.sum(X[:20] @ state.covariance * X[:20], 1))
    p = stats.logistic.cdf((X[:20] @ state.mean)[:, None] + np.outer(spreads, nodes)) @ mass
    expected = (p / mass.sum() - Y[:20]) * (X[:20] @ state.covariance[1])
    np.testing.assert_allclose(slopes(np.zeros(20)), expected, atol=1e-6)


def test_a_flax_module_is_an_unlearner_and_can_be_trained_by_hand():
    state, refit = (F.learn(LOGISTIC, X, Y, w, statistic="gaussian")[0] for w in (None, REST))
    network = load_code(f"{ROOT}/examples/network.py:RowAttention")(nnx.Rngs(0))

    def distance(unlearner):
        return F.kl(F.unlearn(LOGISTIC, state, X[:20], Y[:20], unlearner=unlearner)[0], refit)

    step = nnx.jit(nnx.value_and_grad(distance))
    first, gradient = step(network)
    assert first == pytest.approx(float(distance("newton")), rel=1e-3)
    nnx.update(network, jax.tree.map(lambda w, g: w - 20 * g, nnx.state(network), gradient))
    assert step(network)[0] < 0.995 * first


def test_a_draw_and_a_summary_are_carried_through_a_request(x64):
    options = {"summary": lambda x, y: jnp.outer(x, x)[:2] / (x @ x), "key": jax.random.key(0)}
    state, refit = (F.learn(LOGISTIC, X, Y, w, **options)[0] for w in (None, REST))
    padded = np.r_[X[:20], np.zeros((4, 4))], np.r_[Y[:20], np.zeros(4)], np.arange(24) < 20
    new, _ = F.unlearn(LOGISTIC, state, *padded, unlearner="cubic")
    np.testing.assert_allclose(new.summary, refit.summary, atol=1e-12)
    assert np.abs(new.draw - refit.draw).max() < 0.002 < np.abs(state.draw - refit.draw).min()


@pytest.mark.parametrize(
    ("name", "options", "size"),
    [("poisson", {}, 3), ("linear", {}, 4), ("softmax", {"n_classes": 3}, 9)],
)
def test_each_model_works_in_float32_without_an_intercept(name, options, size):
    model = F.model(name, 3, **options)
    x, y, offset, *_ = simulate(model.likelihood)
    state, refit = (F.learn(model, x[:, 1:], y, w, offset=offset)[0] for w in (None, REST))
    new, info = F.unlearn(model, state, x[:20, 1:], y[:20], offset=offset[:20])
    assert (info.status, info.fallback, new.mean.size) == (0, 0, size)
    assert F.kl(new, refit) < F.kl(state, refit) / 300


def test_padding_may_hold_anything_and_other_bad_rows_are_a_status(x64):
    state, _ = F.learn(LOGISTIC, X, Y)
    junk, weights = np.where(np.arange(20)[:, None] < 10, X[:20], np.nan), np.arange(20) < 10
    padded, clean = (F.unlearn(LOGISTIC, state, x, Y[:20], weights)[0] for x in (junk, X[:20]))
    assert textbook_kl(padded, clean) < 1e-20
    for rows in ((junk, Y[:20]), (X[:20], 2 * Y[:20] - 1), (X[:20], Y[:20], np.full(20, 50))):
        failed, info = F.unlearn(LOGISTIC, state, *rows)
        assert info.status == F.Status.NOT_FINITE and info.kl_estimate == np.inf
        assert F.unlearn(LOGISTIC, failed, X[:20], Y[:20])[1].kl_estimate == np.inf
    assert F.learn(LOGISTIC, X, Y + 1)[1].status != 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.model("tobit", 4), "unknown model"),
        (lambda: F.model("softmax", 4), "needs n_classes"),
        (lambda: F.model("logistic", 0), "n_columns"),
        (lambda: F.model("logistic", 4, -1), "prior_scale"),
        (lambda: F.learn(LOGISTIC, X[:, :3], Y), r"shape \(rows, 4\)"),
        (lambda: F.learn(LOGISTIC, X, Y[:, None]), r"y must have the shape \(200,\)"),
        (lambda: F.learn(LOGISTIC, X, Y, statistic="none"), "needs a key"),
        (lambda: F.learn("logistic", X, Y), "must come from"),
        (lambda: F.unlearn(LOGISTIC, F.learn(LOGISTIC, X, Y), X, Y), "first result"),
        (
            lambda: F.unlearn(LOGISTIC, F.learn(LOGISTIC, X, Y)[0], X, Y, None, "x"),
            "unknown method",
        ),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(avu.InputError, match=message):
        call()


def test_a_float32_fit_leaves_a_later_float64_one_as_it_would_be():
    model, y = F.model("softmax", 2, n_classes=4), np.arange(200) % 4
    single, _ = F.learn(model, X[:, :2].astype(np.float32), y, statistic="gaussian")
    with jax.enable_x64(True):
        double, fit = F.learn(model, X[:, :2], y, statistic="gaussian")
        assert fit.status == 0 and double.mean.dtype == np.float64
        assert F.kl(double, single) < 1e-3
