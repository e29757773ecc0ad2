"""The flow: its map against calculus, and its density against quadrature and exact posteriors."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpyro.distributions import Distribution, MultivariateNormal
from scipy import stats
from scipy.special import logsumexp

import avu
from avu import functional as F
from avu.core.arrays import cast
from avu.unlearners.flow.distribution import FlowDistribution
from avu.unlearners.flow.network import FlowNetwork, shipped_flow
from tests.problems import customers

pytestmark = pytest.mark.usefixtures("float64")
LOGISTIC = F.model("logistic", 4, prior_scale=3.0)


def table(n=60, d=4, seed=0):
    rng = np.random.default_rng(seed)
    x = np.column_stack([np.ones(n), rng.normal(size=(n, d - 1))])
    return x, (x @ np.linspace(1.0, -1.5, d) + rng.logistic(size=n) > 0).astype(float)


def wild(seed, scale):
    """A second stage whose every weight is noise."""
    rng, blank = np.random.default_rng(seed), FlowNetwork.untrained(8, 2, 0)
    return jax.tree.map(lambda part: np.float32(scale * rng.normal(size=part.shape)), blank)


def kl_to_exact(q, x, y, prior_scale=3.0):
    """The bracket's lower end, from a logistic density that is written here."""
    w = np.asarray(q.sample(jax.random.key(0), (20_000,)))
    joint = -np.logaddexp(0, (1 - 2 * y) * (w @ x.T)).sum(1) - (w**2).sum(1) / 2 / prior_scale**2
    log_weights = joint - np.asarray(q.log_prob(w))
    return logsumexp(log_weights) - np.log(len(w)) - log_weights.mean()


@pytest.fixture(scope="module")
def state(float64):
    return F.learn(LOGISTIC, *table())[0]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("skew", [1, 30])
def test_any_weights_give_an_invertible_map_with_the_right_density(state, seed, skew):
    steep = replace(state, higher=jax.tree.map(lambda part: skew * part, state.higher))
    flow = wild(seed, 0.12)(steep)
    noise = np.random.default_rng(seed).normal(size=(6, 4)) * np.logspace(-1, 3, 6)[:, None]
    points = flow.draws(noise)
    back, log_density = flow.inverted(points)
    np.testing.assert_allclose(back, noise, rtol=1e-6, atol=1e-8)
    log_det = np.linalg.slogdet(jax.vmap(jax.jacfwd(flow.draws))(noise))[1]
    np.testing.assert_allclose(log_density, stats.norm.logpdf(noise).sum(1) - log_det, rtol=1e-6)
    # It is onto, too: a point that no likely draw comes near still has noise that leads to it.
    far = np.asarray(state.mean) + 50 * noise
    np.testing.assert_allclose(flow.draws(flow.inverted(far)[0]), far, rtol=1e-6, atol=1e-6)


def test_the_density_integrates_to_one_and_matches_quadrature():
    (x, y), model = table(25, 2), F.model("logistic", 2, prior_scale=3.0)
    fitted = F.learn(model, x, y)[0]
    axes = fitted.mean + np.linspace(-9, 9, 301)[:, None] * fitted.covariance.diagonal() ** 0.5
    grid, cell = np.stack(np.meshgrid(*axes.T), -1), np.prod(axes[1] - axes[0])
    exact = -np.logaddexp(0, (1 - 2 * y) * (grid @ x.T)).sum(-1) - (grid**2).sum(-1) / 18
    exact -= logsumexp(exact) + np.log(cell)
    kls = []
    for family in ("gaussian", FlowNetwork(), "flow"):
        log_q = np.asarray(F.distribution(model, fitted, family).log_prob(grid))
        assert np.exp(log_q).sum() * cell == pytest.approx(1, abs=1e-4)
        kls.append((np.exp(log_q) * (log_q - exact)).sum() * cell)
    assert 0 < 10 * kls[2] < 5 * kls[1] < kls[0]


def test_the_closed_form_is_right_to_first_order():
    """Against exp(-|u|^2/2 - T[He_3]/6), its error falls as the square of T."""
    model, rng = F.model("logistic", 4), np.random.default_rng(0)
    rows, u = rng.normal(size=(7, 4)), rng.normal(size=(200, 4))
    third = np.einsum("ni,nj,nk->ijk", rows, rows, rows)
    hermite = np.einsum("ijk,ni,nj,nk->n", third, u, u, u) - 3 * u @ np.einsum("ijj->i", third)
    blank = F.learn(model, *table())[0].at(F.Gaussian(np.zeros(4), np.eye(4)))

    def error(size):
        higher = type(blank.higher)(size * third, np.zeros((4, 4)))
        q = F.distribution(model, replace(blank, higher=higher), FlowNetwork())
        return np.std(q.log_prob(u) - stats.norm.logpdf(u).sum(1) + size * hermite / 6)

    assert error(1e-3) < 0.05 * np.std(1e-3 * hermite / 6)
    assert 3.5 < error(2e-3) / error(1e-3) < 4.5


def test_an_untrained_network_is_the_closed_form_and_no_weights_bend_a_gaussian(state):
    points = np.asarray(state.mean) + np.random.default_rng(0).normal(size=(9, 4))
    closed, untrained = (f(state) for f in (FlowNetwork(), FlowNetwork.untrained(8, 2, 1)))
    np.testing.assert_allclose(untrained.log_density(points), closed.log_density(points))
    flat = replace(state, higher=jax.tree.map(jnp.zeros_like, state.higher))
    expected = stats.multivariate_normal(state.mean, state.covariance).logpdf(points)
    for network in (wild(0, 0.12), shipped_flow()):
        np.testing.assert_allclose(network(flat).log_density(points), expected, rtol=1e-4)


def test_it_ignores_rotations_the_order_of_rows_and_padding(state):
    (x, y), rng = table(), np.random.default_rng(1)
    turn, order = stats.ortho_group.rvs(4, random_state=rng), rng.permutation(60)
    points = np.asarray(state.mean) + rng.normal(size=(9, 4))
    expected = F.distribution(LOGISTIC, state).log_prob(points)
    turned = F.learn(LOGISTIC, (x @ turn)[order], y[order])[0]
    found = F.distribution(LOGISTIC, turned).log_prob(points @ turn)
    np.testing.assert_allclose(found, expected, atol=1e-6)
    wider = F.model("logistic", 6, prior_scale=3.0)
    padded = F.distribution(wider, F.learn(wider, np.pad(x, [(0, 0), (0, 2)]), y)[0])
    found = padded.log_prob(np.pad(points, [(0, 0), (0, 2)])) - 2 * stats.norm(0, 3).logpdf(0)
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_it_beats_the_refitted_gaussian_after_a_chain_of_requests():
    x, y = table(120)
    state = F.learn(LOGISTIC, x, y)[0]
    for start in (0, 6, 12):
        state, _ = F.unlearn(LOGISTIC, state, x[start : start + 6], y[start : start + 6])
    refit = F.distribution(LOGISTIC, F.learn(LOGISTIC, x[18:], y[18:])[0], "gaussian")
    flow = F.distribution(LOGISTIC, state)
    assert isinstance(flow, Distribution) and flow.event_shape == (4,) and flow.has_rsample
    assert 0 < 20 * kl_to_exact(flow, x[18:], y[18:]) < kl_to_exact(refit, x[18:], y[18:])


def test_a_state_at_the_mode_is_bent_and_moved_towards_the_mean():
    x, y = table(120)
    state = F.learn(LOGISTIC, x, y, learner="laplace")[0]
    flow, plain = (
        kl_to_exact(F.distribution(LOGISTIC, state, f), x, y) for f in ("flow", "gaussian")
    )
    assert 0 < 5 * flow < plain


def test_it_works_under_jit_vmap_and_grad(state):
    (x, y), key = table(), jax.random.key(0)

    def centre(weights):
        new = F.unlearn(LOGISTIC, state, x[:5], y[:5], weights, "cubic")[0]
        q = F.distribution(LOGISTIC, new)
        return q.sample(key, (3, 2)).mean() + q.log_prob(state.mean)

    steps = 1 + 1e-5 * np.concatenate([np.eye(5), -np.eye(5)])
    above, below = np.split(jax.jit(jax.vmap(centre))(steps), 2)
    gradient = jax.jit(jax.grad(centre))(np.ones(5))
    np.testing.assert_allclose(gradient, (above - below) / 2e-5, rtol=1e-4, atol=1e-7)
    returned = jax.jit(lambda state: F.distribution(LOGISTIC, state))(state)
    assert returned.sample(key).shape == (4,) and returned.log_prob(np.zeros((2, 3, 4))).shape == (
        2,
        3,
    )


def test_the_gradient_is_finite_where_axes_have_no_skew(state):
    def at(third):
        flat = replace(state, higher=state.higher._replace(third=third))
        return F.distribution(LOGISTIC, flat).log_prob(state.mean + 1)

    assert np.isfinite(jax.grad(at)(jnp.zeros((4, 4, 4)))).all()


def test_single_precision_is_kept_and_is_finite_far_out(state):
    with jax.enable_x64(False):
        q = F.distribution(LOGISTIC, cast(jax.device_get(state), np.float32))
        far = q.log_prob(np.float32([[1e6, -1e6, 1e5, 0], [0, 0, 0, 0]]))
        assert q.sample(jax.random.key(0)).dtype == far.dtype == np.float32
    expected = F.distribution(LOGISTIC, state).log_prob(np.array([[1e6, -1e6, 1e5, 0], [0] * 4]))
    np.testing.assert_allclose(far, expected, rtol=1e-2)


@pytest.mark.parametrize("options", [{"statistic": "gaussian"}, {"learner": "mode"}])
def test_without_a_third_derivative_it_is_the_gaussian(options):
    state = F.learn(LOGISTIC, *table(), **options)[0]
    q, point = F.distribution(LOGISTIC, state), np.asarray(state.mean) + 0.3
    assert isinstance(q, MultivariateNormal)
    expected = stats.multivariate_normal(state.mean, state.covariance).logpdf(point)
    assert q.log_prob(point) == pytest.approx(expected, abs=1e-6)


def test_bad_arguments_are_named(state, tmp_path):
    with pytest.raises(avu.InputError, match="unknown family 'student'"):
        F.distribution(LOGISTIC, state, "student")
    with pytest.raises(avu.InputError, match="holds no posterior mean"):
        F.distribution(LOGISTIC, state.lowered("curvature"))
    with pytest.raises(avu.InputError, match="has no flow"):
        F.load_flow(tmp_path)
    FlowNetwork({"first": {"kernel": np.ones((2, 2))}}).save(tmp_path / "flow.npz")
    with pytest.raises(avu.InputError, match="corrupt"):
        F.load_flow(tmp_path)
    with pytest.raises(avu.InputError, match="level must be between"):
        avu.fit(customers(), "y", "customer").summary(95)


def test_moved_draws_of_one_flow_are_draws_of_the_other(state):
    x, y = table()
    new, flow = F.unlearn(LOGISTIC, state, x[:8], y[:8], unlearner="cubic")[0], shipped_flow()
    draws = flow(state).draws(np.random.default_rng(0).normal(size=(4000, 4)))
    moved, log_det = flow.moved(state, new, draws)
    jacobian = jax.jacfwd(lambda draw: flow.moved(state, new, draw[None])[0][0])(draws[0])
    assert log_det[0] == pytest.approx(np.linalg.slogdet(jacobian)[1], abs=1e-8)
    # The new flow is built on the old axes here, which changes only its second order.
    gap = flow(state).log_density(draws) - log_det - flow(new).log_density(moved)
    assert abs(gap.mean()) < 0.01
    np.testing.assert_allclose(flow.moved(state, state, draws)[0], draws, atol=1e-9)


def test_a_stored_model_gives_intervals_in_raw_units_that_match_quadrature(tmp_path):
    rng = np.random.default_rng(0)
    dose = rng.normal(50, 8, 50)
    rows = pd.DataFrame(
        {"id": range(50), "dose": dose, "y": (dose - 55) / 4 > rng.logistic(size=50)}
    )
    model = avu.fit(rows, "y", "id", prior_scale=5.0)
    model.forget(rows[:12])
    model.save(tmp_path / "m.avu")
    with jax.enable_x64(False):
        model = avu.load(tmp_path / "m.avu")
        q, found, posterior = model.distribution(), model.summary(), model.posterior
        draws = np.asarray(q.sample(jax.random.key(0), (40_000,)))
    kept = rows[12:]
    z = ((kept.dose - kept.dose.mean()) / kept.dose.std(ddof=0)).to_numpy()
    a, b = np.meshgrid(np.linspace(-12, 6, 600), np.linspace(-3, 15, 900))
    losses = np.logaddexp(0, (1 - 2.0 * kept.y.to_numpy()) * (a[..., None] + b[..., None] * z))
    density = np.exp(-losses.sum(-1) - a**2 / 200 - b**2 / 50).sum(1)
    below = (np.cumsum(density) - density / 2) / density.sum()
    exact = np.interp([0.025, 0.975], below, b[:, 0]) / kept.dose.std(ddof=0)
    plain = stats.norm(posterior.mean[1], posterior.covariance[1, 1] ** 0.5).interval(0.95)
    assert list(found.columns) == ["mean", "sd", "lower", "upper"] and isinstance(
        q, FlowDistribution
    )
    assert list(found.index) == posterior.names
    ends = found.loc["dose", ["lower", "upper"]].to_numpy()
    assert np.abs(ends - exact).max() < np.abs(plain - exact).max() / 3
    assert np.abs(np.quantile(draws[:, 1], [0.025, 0.975]) - ends).max() < 0.1 * found.sd["dose"]
    gaussian = model.distribution("gaussian")
    expected = stats.multivariate_normal(posterior.mean, posterior.covariance).logpdf(draws[:5])
    np.testing.assert_allclose(gaussian.log_prob(draws[:5].astype(float)), expected, rtol=1e-8)
    ratios = np.exp(gaussian.log_prob(draws.astype(float)) - q.log_prob(draws.astype(float)))
    assert 0.5 < np.median(ratios) < 1.5  # so the change of units is in the flow's density


@pytest.mark.parametrize("options", [{"learner": "mode"}, {"statistic": "gaussian"}])
def test_a_stored_model_without_a_flow_summarises_its_gaussian(options):
    model = avu.fit(customers(model="softmax"), "y", "customer", "softmax", **options)
    found, posterior = model.summary(0.9), model.posterior
    sd = posterior.covariance.diagonal() ** 0.5
    np.testing.assert_allclose(
        found[["lower", "upper"]].T, stats.norm(posterior.mean, sd).interval(0.9)
    )
    q = model.distribution()
    np.testing.assert_allclose(q.variance, sd**2, rtol=1e-6)
    assert np.isfinite(q.log_prob(q.sample(jax.random.key(0))))


@pytest.mark.parametrize("family", ["flow", "gaussian"])
def test_a_distribution_that_float32_cannot_resolve_is_refused_there(family):
    rows = customers()
    model = avu.fit(rows.assign(age=rows.age + 1.7e9), "y", "customer")
    with jax.enable_x64(False):
        assert avu.fit(rows, "y", "customer").distribution(family).event_shape == (6,)
        with pytest.raises(avu.InputError, match="jax_enable_x64"):
            model.distribution(family)
    q = model.distribution(family)
    near = avu.fit(rows, "y", "customer").distribution(family)
    entropies = [
        -float(each.log_prob(each.sample(jax.random.key(0), (4000,))).mean()) for each in (q, near)
    ]
    assert entropies[0] == pytest.approx(entropies[1], abs=0.2)


def test_a_sketch_gives_a_flow_that_beats_the_gaussian():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(120, 30))
    y = x[:, :5].sum(1) / 2 + rng.logistic(size=120) > 0
    model = avu.fit(x, y, range(120), standardize=False, intercept_scale=1.0, statistic="sketch")
    design = np.column_stack([np.ones(120), x])
    flow, plain = (kl_to_exact(model.distribution(f), design, y, 1.0) for f in ("flow", "gaussian"))
    assert model.statistic == "sketch" and 0 < 1.5 * flow < plain
