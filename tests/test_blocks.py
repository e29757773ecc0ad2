"""A softmax with many classes, against scikit-learn and against its Hessian written out."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression

import avu

pytestmark = pytest.mark.filterwarnings("ignore::avu.AvuWarning")
K, N = 40, 2000
IDS = np.arange(N)
_rng = np.random.default_rng(0)
Y = IDS % K
X = (_rng.normal(size=(K, 20))[Y] + 1.5 * _rng.normal(size=(N, 20))) / 8


def refit(kept):
    return LogisticRegression(C=4, tol=1e-12, solver="newton-cholesky").fit(X[kept], Y[kept])


def rows(at):
    return X[at], Y[at], IDS[at]


@pytest.fixture(scope="module")
def adopted():
    return avu.adopt(LogisticRegression(C=4).fit(X, Y), X, Y, IDS)


def gap(model, truth, kept):
    """How far the retained rows' objective is above its least value, in nats."""

    def objective(own):
        log_p = own.predict_log_proba(X[kept])[np.arange(len(Y[kept])), Y[kept]]
        return np.square(own.coef_).sum() / 8 - log_p.sum()

    return objective(model.to_sklearn()) - objective(truth)


def test_the_fit_is_scikit_learns_and_each_block_is_the_hessians(adopted):
    truth = refit(slice(None))
    assert abs(gap(adopted, truth, slice(None))) < 1e-6
    z, p = np.insert(X, 0, 1, axis=1), softmax(truth.decision_function(X), 1)
    block = z.T * (p * (1 - p))[:, 3] @ z + np.diag([0] + [1 / 4] * 20)
    stored = vars(adopted.posterior)["_curvature"].inverses[3]
    np.testing.assert_allclose(stored @ block, np.eye(21), atol=1e-3)


@pytest.mark.parametrize("erased", [IDS[:1], IDS[:30], IDS[Y == 7][:10]], ids=len)
def test_a_step_mends_most_of_the_distance_and_its_estimate_is_above_the_rest(
    adopted, erased, tmp_path
):
    adopted.copy().save(tmp_path / "m.avu")
    model, kept = avu.load(tmp_path / "m.avu"), np.setdiff1d(IDS, erased)
    receipt, truth = model.forget(rows(erased), tolerance=np.inf), refit(kept)
    left = gap(model, truth, kept)
    assert left < gap(adopted, truth, kept) / 8 and left < receipt.kl_estimate < 40 * left
    assert model.certify(rows(kept)).kl == pytest.approx(left, rel=0.2)
    assert any("mask" in note or "noise" in note for note in receipt.notes)


def test_a_polish_reaches_the_refit_and_leaves_its_blocks(adopted):
    model, kept = adopted.copy(), slice(200, None)
    model.forget(rows(slice(200)), tolerance=1e-5, retained=rows(kept))
    assert gap(model, refit(kept), kept) < 1e-5
    fresh = avu.adopt(refit(kept), *rows(kept))
    np.testing.assert_allclose(model.posterior.sd, fresh.posterior.sd, rtol=1e-2)


def test_a_gross_outlier_is_refused_without_the_retained_rows():
    x = X[:800] * 8
    x[0, 2] = 3000
    model = avu.fit(x, Y[:800], IDS[:800], model="softmax", learner="mode")
    with pytest.raises(avu.ToleranceError):
        model.forget((x[:1], Y[:1], IDS[:1]))
    model.forget((x[:1], Y[:1], IDS[:1]), retained=(x[1:], Y[1:800], IDS[1:800]))
    assert model.certify((x[1:], Y[1:800], IDS[1:800])).kl < 1e-4


def test_draws_and_intervals_have_the_stated_spread(adopted):
    posterior, draws = adopted.posterior, [adopted.sample(seed) for seed in range(400)]
    np.testing.assert_allclose(posterior.sd, posterior.covariance.diagonal() ** 0.5, rtol=1e-4)
    np.testing.assert_allclose(np.std(draws, 0), posterior.sd, rtol=0.2)
