"""The proved bound of a head at its mode, against brute-force refits."""

import math

import numpy as np
import pytest
from scipy.integrate import quad
from scipy.stats import norm

import avu
from avu import functional as F
from avu.models.heads import ClassifierHead
from avu.statistics.proof import gaussian_epsilon
from avu.unlearners.head import STEPS
from tests.heads import (
    HEADS,
    arrays,
    by_scikit_learn,
    derivatives,
    designed,
    learned,
    likelihood,
    newton_refit,
    part,
    penalty,
)

pytestmark = pytest.mark.filterwarnings("ignore::avu.AvuWarning")


@pytest.mark.parametrize("model", HEADS)
@pytest.mark.parametrize("as_if_wide", [False, True])
def test_the_bound_holds_on_every_request_of_many_streams_and_so_does_each_of_its_parts(
    model, as_if_wide, monkeypatch
):
    for width in ("_NARROW", "_QUICK", "_AFFORDABLE") * as_if_wide:
        monkeypatch.setattr(f"avu.statistics.proof.{width}", 0)
    head, rng, finite = HEADS[model], np.random.default_rng(0), 0
    for seed in range(24):
        n, c = int(rng.choice([150, 500, 1500])), int(rng.integers(1, 5))
        rows = designed(arrays(model, n, c, seed, tails=rng.choice([0, 0, 0.6])))
        # Columns that are not centred tie the intercept to the other coefficients.
        rows.x[:, 1:] += rng.choice([0, 3])
        ridge = rng.choice([0.1, 1, 10, 1000])
        ridge = penalty(ridge, c + 1, rng.choice([0, 0, 0.01, ridge]))
        mode = learned(model, rows, ridge, proved=True)
        w, family = head.coefficients(mode.mean), likelihood(model)
        slopes = head.loss(head.predictors(w, rows), rows)[1]
        influence = np.vecdot(slopes, np.matvec(mode.curvature.inverse.of_rows(rows.x), slopes))
        order = np.argsort([rng.random(n), -influence, rows.x[:, 1]][seed % 3])
        for index in order[: 40 * (size := 1 + seed % 2)].reshape(-1, size):
            method = rng.choice(STEPS, p=[0.7, 0.2, 0.08, 0.02])
            mode, rows = (
                F.unlearn(family, mode, rows.take(index), unlearner=str(method))[0],
                rows.without(index),
            )
            if len(set(rows.y[rows.weight > 0])) < len(set(rows.y)) and not head.quadratic:
                # Without a class, an intercept that has no prior has no mode.
                assert ridge[0] or math.isinf(mode.proof.distance)
                break
            if math.isinf(mode.proof.distance):
                mode = F.repair(family, mode, rows)[0]
            else:
                finite += 1
            w = head.coefficients(mode.mean)
            proof, root = mode.proof, np.linalg.cholesky(mode.curvature.inverse.dense())
            gradient, hessian = derivatives(head, rows, ridge, w)
            gap = (w - newton_refit(head, rows, ridge, w)).ravel()
            assert np.linalg.norm(gradient @ root) <= proof.gradient
            assert np.linalg.norm(gradient) <= proof.plain_gradient
            assert np.abs(np.linalg.eigvalsh(root.T @ hessian @ root) - 1).max() <= proof.slack
            assert np.linalg.norm(root, 2) ** 2 <= proof.widest
            assert np.linalg.norm(np.linalg.solve(root, gap)) <= proof.distance + 1e-13
            assert gap @ gap / 2 <= proof.kl(w, ridge, 1.0)
            if not head.quadratic:
                spread = np.vecdot(head.pairs @ mode.curvature.inverse.of_rows(rows.x), head.pairs)
                assert spread[rows.weight > 0].max() <= proof.reach**2
                t, v = head.predictors(w, rows), root @ rng.normal(size=w.size)
                v = w if seed % 2 else v.reshape(w.shape)
                moves = rows.x @ v.T / np.linalg.norm(np.linalg.solve(root, v.ravel()))
                cubes = np.matvec(head.log_curvature_slopes(t), moves) * (moves @ head.pairs.T) ** 2
                assert rows.weight @ np.abs(np.vecdot(head.curvatures(t), cubes)) <= proof.bend
    assert finite > 450


@pytest.mark.usefixtures("unmasked")
def test_a_head_too_wide_for_eigenvalues_has_a_finite_bound_that_holds():
    x, y, ids = arrays("logistic", 2500, 2050)
    table = x / 45 + 0.02, y, ids
    fitted = avu.fit(*table, prior_scale=0.3, learner="mode", noise=0.05)
    receipt, rest = fitted.forget(part(table, [0])), part(table, slice(1, None))
    gap = fitted.posterior.mean - by_scikit_learn("logistic", rest, 0.3)
    assert gap @ gap / (2 * 0.05**2) < receipt.kl_bound < 1
    widest = np.linalg.eigvalsh(fitted.posterior.covariance)[-1]
    assert widest <= fitted._ledger.snapshot.state.proof.widest < 3 * widest


def test_the_bound_is_tight_on_a_long_table():
    table = arrays("logistic", 100_000, 15)
    fitted, rows, ratios = avu.fit(*table, learner="mode", noise=0.01), designed(table), []
    for index in np.arange(5 * 32).reshape(5, -1):
        after, rest = fitted.copy(), rows.without(index)
        receipt, w = after.forget(part(table, index)), after.posterior.mean[None]
        gap = (w - newton_refit(ClassifierHead(), rest, penalty(1, 16), w))[0]
        distance = (gap @ derivatives(ClassifierHead(), rest, penalty(1, 16), w)[1] @ gap) ** 0.5
        ratios.append(receipt.diagnostics["distance_bound"] / distance)
        assert 1 < receipt.kl_bound / (gap @ gap / 2e-4) < 300**2
    assert min(ratios) > 1 and np.median(ratios) < 60


@pytest.mark.parametrize("kl", [1e-6, 0.05, 3, 200])
def test_epsilon_is_where_the_hockey_stick_divergence_is_delta(kl):
    epsilon, m = gaussian_epsilon(kl, 1e-4), (2 * kl) ** 0.5
    start = epsilon / m + m / 2
    excess = quad(lambda z: norm.pdf(z, m) * -np.expm1(epsilon + kl - m * z), start, start + 20)[0]
    assert excess == pytest.approx(1e-4, rel=1e-5)
    assert (gaussian_epsilon(0.0, 0.1), gaussian_epsilon(math.inf, 0.1)) == (0, math.inf)


@pytest.mark.parametrize("model", ["logistic", "softmax"])
def test_a_failed_proof_advises_a_polish_which_renews_it(model):
    table = arrays(model)
    fitted = avu.fit(*table, model=model, learner="mode", noise=0.05)
    receipt, rest = fitted.forget(part(table, slice(400))), part(table, slice(401, None))
    assert receipt.kl_bound == receipt.epsilon(1e-4) == math.inf and "polish" in receipt.notes[0]
    with pytest.raises(avu.ToleranceError, match="to polish"):
        fitted.forget(part(table, [400]), tolerance=1e-8)
    with pytest.raises(avu.InputError, match="exactly the 199 rows"):
        fitted.forget(part(table, [400]), tolerance=1e-8, retained=part(rest, slice(1, None)))
    receipt = fitted.forget(part(table, [400]), tolerance=1e-8, retained=rest)
    assert receipt.method == "polish" and receipt.diagnostics["renewed_hessian"]
    assert receipt.epsilon(delta=1e-4) < 0.01 and receipt.kl_estimate < 1e-8
    np.testing.assert_allclose(fitted.posterior.mean, by_scikit_learn(model, rest), atol=1e-6)
