import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special, stats

from avu.core.gaussian import Gaussian, kl_divergence, transport
from avu.models.automatic import Terms, expected_terms
from avu.models.coding import scaling_of
from avu.models.glm import Logistic
from avu.models.softmax import Softmax
from tests.problems import MODELS, simulate, textbook_kl

pytestmark = pytest.mark.usefixtures("float64")
each_model = pytest.mark.parametrize("model", MODELS, ids=lambda model: model.name)


def gaussian_for(model, d=4, seed=1):
    rng, size = np.random.default_rng(seed), model.n_parameters(d)
    root = 0.12 * rng.normal(size=(size, size)) / np.sqrt(size)
    return 0.3 * rng.normal(size=size), root @ root.T + 0.01 * np.eye(size)


@each_model
def test_losses_match_scipy(model):
    rows, (w, _) = simulate(model, 20), gaussian_for(model)
    eta = rows.x @ w[:4]
    expected = {
        "logistic": lambda: stats.bernoulli.logpmf(rows.y, special.expit(eta)),
        "softmax": lambda: special.log_softmax(rows.x @ w.reshape(3, 4).T, 1)[
            range(20), rows.y.astype(int)
        ],
        "poisson": lambda: stats.poisson.logpmf(rows.y, np.exp(eta + rows.offset)),
        "linear": lambda: stats.norm.logpdf(rows.y, eta, np.exp(w[-1])),
        "linear_known_noise": lambda: stats.norm.logpdf(rows.y, eta, 0.7),
        "gaussian_mean": lambda: stats.norm.logpdf(rows.x, w, 1.3).sum(1),
    }[model.name]()
    np.testing.assert_allclose(-model.losses(w, rows), expected, rtol=1e-10)


@each_model
def test_expected_derivatives_match_sampled_automatic_derivatives(model):
    rows, (mean, covariance) = simulate(model, 20), gaussian_for(model)
    draws = stats.qmc.MultivariateNormalQMC(mean, covariance, rng=0).random(2048)

    def total(w):
        return model.losses(w, rows).sum()

    derivatives = (total, jax.grad(total), jax.hessian(total), jax.jacfwd(jax.hessian(total)))
    sampled = jax.jit(lambda: [jax.vmap(f)(draws).mean(0) for f in derivatives])()
    ours = jax.jit(
        lambda: [*model.moments(mean, covariance, rows), model.higher(mean, covariance, rows).third]
    )()
    for value, truth in zip(ours, sampled, strict=True):
        assert np.abs(value - truth).max() <= 3e-3 * np.abs(truth).max()


@pytest.mark.parametrize(("mean", "sd"), [(0.3, 0.0), (-2, 1), (4, 12), (-30, 40), (500, 1000)])
def test_logistic_expectations_stay_accurate_for_wide_logits(mean, sd):
    def expectation(f):
        if sd == 0:
            return f(mean)
        cuts = sorted(
            {mean - 9 * sd, mean + 9 * sd, *np.clip([-40, 0, 40], mean - 9 * sd, mean + 9 * sd)}
        )
        return sum(
            integrate.quad(lambda t: f(t) * stats.norm.pdf(t, mean, sd), *ends)[0]
            for ends in zip(cuts, cuts[1:], strict=False)
        )

    p = special.expit
    truth = [
        lambda t: np.logaddexp(0, t),
        p,
        lambda t: p(t) * p(-t),
        lambda t: p(t) * p(-t) * (1 - 2 * p(t)),
    ]
    ours = Logistic().link_derivatives(0.0, np.array([mean]), np.array([sd**2]))
    np.testing.assert_allclose(np.ravel(ours), list(map(expectation, truth)), atol=2e-7, rtol=1e-8)


@pytest.mark.parametrize("n_classes", [2, 4, 7])
def test_softmax_cubature_matches_sampling(n_classes):
    model = Softmax(n_classes)
    rows, (mean, covariance) = simulate(Logistic(), 10), gaussian_for(model)
    draws = stats.qmc.MultivariateNormalQMC(mean, 10 * covariance, rng=0).random(8192)
    truth = float(jax.vmap(lambda w: model.losses(w, rows).sum())(draws).mean())
    assert jax.jit(model.expected_loss)(mean, 10 * covariance, rows) == pytest.approx(
        truth, rel=3e-3
    )


def test_a_long_table_sums_like_its_pieces():
    rows, q = simulate(Logistic(), 5000), gaussian_for(Logistic())
    np.testing.assert_allclose(
        Logistic().moments(*q, rows).hessian, Logistic().chunk_moments(*q, rows).hessian
    )


@pytest.mark.parametrize("model", MODELS[:5], ids=lambda model: model.name)
def test_reparametrisation_describes_the_same_fit(model):
    rows, (w, _) = simulate(model, 20), gaussian_for(model)
    rows = rows._replace(x=rows.x * [1, 3, 0.1, 2] + [0, 1, -2, 0])
    scaling = scaling_of(model, rows)
    matrix, shift = model.reparametrisation(scaling)
    scaled = model.losses(matrix @ w + shift, scaling.apply(rows))
    np.testing.assert_allclose(scaled + np.log(scaling.scale[-1]), model.losses(w, rows), rtol=1e-9)


@pytest.mark.parametrize("seed", range(5))
def test_gaussian_kl_density_and_transport(seed):
    q, p = (
        Gaussian(m, np.linalg.inv(s))
        for m, s in (gaussian_for(Logistic(), seed=seed + k) for k in (0, 9))
    )
    noise = np.random.default_rng(seed).normal(size=(3, 4))
    assert kl_divergence(q, p) == pytest.approx(textbook_kl(q, p), rel=1e-10)
    np.testing.assert_allclose(
        q.log_density(noise), stats.multivariate_normal(q.mean, q.covariance).logpdf(noise)
    )
    np.testing.assert_allclose(transport(q, p, q.draws(noise)), p.draws(noise))
    assert kl_divergence(q._replace(precision=-q.precision), p) == np.inf


def test_independent_batched_factorisations_do_not_deadlock():
    """jaxlib 0.10 hangs here on two cores. The suite's timeout would catch it."""
    roots = np.random.default_rng(0).normal(size=(4, 400, 24, 24))
    matrices = roots @ roots.mT + np.eye(24)

    def chain(matrix):
        factor = jnp.linalg.cholesky(matrix)
        return jnp.linalg.solve(factor @ factor.T, matrix)

    for result in jax.jit(lambda stacks: [jax.vmap(chain)(stack) for stack in stacks])(
        list(matrices)
    ):
        assert np.abs(result - np.eye(24)).max() < 1e-9


def test_a_term_that_reads_fewer_directions_than_the_rank_is_counted_once():
    """Whether rounding repeats its direction depends on the covariance, so many are tried."""
    terms = Terms(lambda w, _: w[0] ** 2 / 2, lambda w, _: w[:1], np.zeros(1), np.ones(1), 2)
    roots = np.random.default_rng(0).normal(size=(200, 3, 9))
    found = jax.jit(jax.vmap(lambda root: expected_terms(terms, np.ones(3), root @ root.T)))(roots)
    assert np.abs(found.moments.hessian - np.diag([1.0, 0, 0])).max() < 1e-9
    assert np.abs(found.moments.gradient - np.eye(3)[0]).max() < 1e-9
