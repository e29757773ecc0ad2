"""Fits of symmetric models, against modes that are known in closed form or found by SciPy."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy.optimize import minimize

import avu
from avu import functional as F
from avu.core.gaussian import Gaussian
from avu.learners.learner import Fit
from avu.learners.saddles import off_saddles

pytestmark = pytest.mark.filterwarnings("ignore::avu.AvuWarning")
SEED, NOISE, SCALE = 0, 0.9, 0.5


def factorisation(rank):
    def ratings(user, n_user, item, n_item, r):
        users = numpyro.sample("users", dist.Normal(0, SCALE).expand([n_user, rank]).to_event(2))
        items = numpyro.sample("items", dist.Normal(0, SCALE).expand([n_item, rank]).to_event(2))
        numpyro.sample("r", dist.Normal((users[user] * items[item]).sum(-1), NOISE), obs=r)

    return avu.from_numpyro(ratings)


def rated(shape, values):
    """A table of all the cells of a matrix with these singular values, and its leading term."""
    rng = np.random.default_rng(SEED)
    left, right = (np.linalg.qr(rng.normal(size=(n, len(values))))[0] for n in shape)
    user, item = np.indices(shape).reshape(2, -1)
    cells = {"user": [f"u{i:03}" for i in user], "item": [f"i{i:03}" for i in item]}
    table = pd.DataFrame(cells | {"r": (left * values @ right.T).ravel()})
    return table, np.outer(left[:, 0], right[:, 0])


def factors(model, name, rank):
    posterior = model.posterior
    return posterior.mean[[name in each for each in posterior.names]].reshape(-1, rank)


@pytest.mark.parametrize(("shape", "rank"), [((12, 10), 1), ((12, 10), 2), ((150, 4), 1)])
def test_a_factorisation_leaves_zero_and_so_does_its_refit(shape, rank):
    """The mode shrinks a singular value by NOISE^2 / SCALE^2, and a mean shrinks it further."""
    top = 5 * max(shape) ** 0.5
    table, leading = rated(shape, [top, 5.0, 3.0])
    model = avu.fit(table, "r", "user", model=factorisation(rank), statistic="gaussian")
    assert bool(model._ledger.snapshot.preprocessor.program.sparse) == (shape[0] > 100)
    product = factors(model, "users", rank) @ factors(model, "items", rank).T
    mode = (top - (NOISE / SCALE) ** 2) * leading
    assert np.linalg.norm(product - mode) < 0.2 * np.linalg.norm(mode)
    assert model.certify(table).kl < 1e-6


def test_a_factorisation_whose_best_gaussian_spans_the_saddle_is_refused():
    table, _ = rated((12, 10), [6.0, 4.0, 3.0])
    with pytest.raises(avu.ConvergenceError, match="saddle point.*break the model's symmetry"):
        avu.fit(table, "r", "user", model=factorisation(1), statistic="gaussian")


class Intensity(avu.Likelihood):
    """Only the square of the predictor is seen, so its sign is lost."""

    name = "intensity"

    def loss(self, y, predictor):
        return (y - predictor**2) ** 2 / 2

    def mean(self, predictor):
        return predictor**2


def test_a_likelihood_leaves_zero_and_under_jit_its_status_says_that_it_cannot():
    rng = np.random.default_rng(SEED)
    x = np.c_[np.ones(300), rng.normal(size=(300, 2))]
    y = (x @ [0.5, 1.0, -0.7]) ** 2 + rng.normal(size=300)
    mode = minimize(lambda w: ((y - (x @ w) ** 2) ** 2).sum() + w @ w, [0.5, 1.0, -0.7]).x
    stored = avu.fit(x[:, 1:], y, range(300), Intensity(), standardize=False, intercept_scale=1.0)
    model = F.model(Intensity(), 3)
    state, fit = F.learn(model, x, y)
    assert fit.status == F.Status.OK
    for mean in (stored.posterior.mean, state.mean):
        np.testing.assert_allclose(mean * np.sign(mean @ mode), mode, atol=0.01)
    with jax.enable_x64(True):
        status = jax.jit(lambda start: F.learn(model, x, y, start=start)[1].status)
        assert status(F.Gaussian(np.zeros(3), 100 * np.eye(3))) == F.Status.SADDLE
        assert status(F.Gaussian(mode, 100 * np.eye(3))) == F.Status.OK


@pytest.mark.parametrize(("slope", "restarts"), [(0.0, 1), (1.0, 0)])
def test_one_falling_direction_among_a_thousand_is_found_unless_it_is_a_slope(slope, restarts):
    rng, starts = np.random.default_rng(SEED), []
    curvatures, scales = np.r_[-1.5, rng.uniform(0.3, 3, 999)], np.exp(rng.normal(size=1000))
    tilt = np.r_[slope, rng.normal(size=999) / 10]

    def slopes(points):
        z = points / scales
        energies = z @ tilt + z**2 @ curvatures / 2 + z[:, 0] ** 4 / 5
        return energies, (tilt + z * curvatures + np.eye(1, 1000) * 0.8 * z**3) / scales

    fit = Fit(Gaussian(np.zeros(1000), np.diag(scales**-2)), F.Status.OK, 1, 0.0)
    result = off_saddles(fit, slopes, lambda start: starts.append(start) or fit)
    assert len(starts) == restarts
    assert result.status == F.Status.SADDLE if restarts else result is fit
