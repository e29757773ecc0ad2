"""One engine: its public functions, its contracts, and parts that are added from outside."""

from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import avu
from avu import functional as F
from avu.core.rows import Rows
from avu.learners.learner import Fit, Learner
from avu.learners.variational import Laplace
from avu.statistics.curvature import Curvature
from avu.unlearners.unlearner import Info, Unlearner

pytestmark = pytest.mark.usefixtures("float64")

N, D = 600, 5
MODEL = F.model("logistic", n_columns=D)
RNG = np.random.default_rng(0)
X = np.column_stack([np.ones(N), RNG.normal(size=(N, D - 1))])
Y = (X @ RNG.normal(size=D) / 2 + RNG.logistic(size=N) > 0).astype(float)
LEARNERS = ["laplace", "mode"]


def refit(first=0):
    """scikit-learn's mode of the rows from `first` on."""
    fitted = LogisticRegression(fit_intercept=False, solver="newton-cholesky", tol=1e-12)
    return fitted.fit(X[first:], Y[first:]).coef_[0]


def hessian(w, first=0):
    p = expit(X[first:] @ w)
    return np.eye(D) + X[first:].T * (p * (1 - p)) @ X[first:]


def nats(state, first):
    gap = np.asarray(state.params) - (best := refit(first))
    return gap @ hessian(best, first) @ gap / 2


@pytest.mark.parametrize("learner", LEARNERS)
def test_both_learners_of_a_mode_agree_with_scikit_learn_and_unlearn_towards_it(learner):
    state, fit = F.learn(MODEL, X, Y, learner=learner)
    assert fit.status == 0 and nats(state, 0) < 1e-12
    np.testing.assert_allclose(state.precision, hessian(refit()), rtol=1e-4, atol=1e-3)
    new, info = F.unlearn(MODEL, state, X[:30], Y[:30])
    assert info.status == 0 and new.n_rows == N - 30
    assert nats(new, 30) < info.kl_estimate < nats(state, 30) / 10


@pytest.mark.parametrize("learner", LEARNERS)
def test_a_request_also_answers_the_gradient_of_a_fit_that_stopped_early(learner):
    early = refit() + 0.03
    state, fit = F.summarize(MODEL, early, X, Y, learner=learner)
    np.testing.assert_array_equal(state.params, early)
    assert fit.kl_estimate == pytest.approx(nats(state, 0), rel=0.1)
    new, info = F.unlearn(MODEL, state, X[:3], Y[:3])
    assert info.status == 0 and nats(new, 3) < min(nats(state, 0) / 1000, info.kl_estimate)
    again, _ = F.unlearn(MODEL, new, X[3:6], Y[3:6])
    assert nats(again, 6) < nats(state, 0) / 1000


@pytest.mark.parametrize("learner", LEARNERS)
def test_a_repair_reaches_the_refit_and_keeps_to_its_passes(learner):
    state, _ = F.learn(MODEL, X, Y, learner=learner)
    rough, _ = F.unlearn(MODEL, state, X[:300], Y[:300], unlearner="influence")
    short, info = F.repair(MODEL, rough, X[300:], Y[300:], passes=2)
    whole, _ = F.repair(MODEL, rough, X[300:], Y[300:])
    assert info.status == 0
    assert nats(whole, 300) < 1e-7 < nats(short, 300) < nats(rough, 300) / 10


def test_a_summary_and_a_repair_can_be_traced():
    @jax.jit
    def served(params):
        state, _ = F.summarize(MODEL, params, X, Y)
        return F.repair(MODEL, F.unlearn(MODEL, state, X[:30], Y[:30])[0], X[30:], Y[30:])[0]

    assert nats(served(refit()), 30) < 1e-7


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda state: F.summarize(MODEL, np.zeros(D + 1), X, Y), r"the shape \(5,\)"),
        (lambda state: F.summarize(MODEL, refit(), X, Y, learner="variational"), "choose laplace"),
        (lambda state: F.repair(MODEL, state, X, Y, passes=0), "at least 1"),
        (lambda state: F.learn(MODEL, X, np.where(Y, "yes", "no")), "must hold numbers"),
        (lambda state: F.unlearn(MODEL, state, X[:1], Y[:1], unlearner="polish"), "see repair"),
        (lambda state: F.learn(F.model("probit", D), X, Y, learner="mode"), "logistic"),
        (lambda state: jax.jit(lambda x: F.learn(MODEL, x, Y, learner="mode"))(X), "be traced"),
    ],
)
def test_a_wrong_call_is_refused_with_its_cause(call, message):
    with pytest.raises(avu.InputError, match=message):
        call(F.learn(MODEL, X, Y, learner="mode")[0])


@pytest.mark.parametrize("learner", LEARNERS)
def test_each_curvature_solves_samples_and_loses_rows_as_the_dense_hessian_does(learner):
    state, _ = F.learn(MODEL, X, Y, learner=learner)
    w = np.asarray(state.mean)
    less = state.curvature.without(MODEL.likelihood, w, Rows.of(X[:50], Y[:50]))
    for curvature, first in ((state.curvature, 0), (less, 50)):
        covariance, root = np.linalg.inv(hessian(w, first)), curvature.sample(np.eye(D))
        np.testing.assert_allclose(curvature.solve(X[:3]), X[:3] @ covariance, atol=1e-5)
        np.testing.assert_allclose(root.T @ root, covariance, atol=1e-5)


class Diagonal(Curvature):
    entries: np.ndarray

    @property
    def size(self):
        return len(self.entries)

    def solve(self, gradients):
        return gradients / self.entries

    def sample(self, noise):
        return noise / self.entries**0.5

    def without(self, model, point, rows):
        p = expit(rows.x @ point)
        return Diagonal(self.entries - (rows.weight * p * (1 - p)) @ rows.x**2)


class DiagonalLaplace(Learner):
    name = "diagonal"

    def learn(self, model, prior, rows, statistic, start):
        state, fit = Laplace().learn(model, prior, rows, statistic, start)
        state = replace(state, curvature=Diagonal(state.precision.diagonal()), higher=None)
        return state, Fit(None, *fit[1:])


def test_a_new_curvature_and_its_learner_need_no_other_change():
    state, _ = F.learn(MODEL, X, Y, learner=DiagonalLaplace())
    new, info = F.unlearn(MODEL, state, X[:60], Y[:60])
    assert info.status == 0 and info.kl_estimate == np.inf
    assert isinstance(new.curvature, Diagonal) and nats(new, 60) < nats(state, 60) / 5
    assert nats(F.repair(MODEL, new, X[60:], Y[60:])[0], 60) < 1e-7


def test_a_new_unlearner_is_given_only_the_erased_rows():
    seen = []

    class Stay(Unlearner):
        name = "stay"

        def unlearn(self, model, state, request):
            seen.append(request.rows.x)
            return state.after(request.rows), Info(None, True, True)

    new, _ = F.unlearn(MODEL, F.learn(MODEL, X, Y)[0], X[:7], Y[:7], unlearner=Stay())
    assert new.n_rows == N - 7
    np.testing.assert_array_equal(seen, [X[:7]])


@pytest.mark.parametrize(
    "options",
    [{}, {"learner": "mode"}, {"model": "linear"}, {"learner": "nuts"}],
    ids=["gaussian", "mode", "exact", "draws"],
)
def test_every_kind_of_stored_model_forgets_through_one_call_of_unlearn(options, monkeypatch):
    table = pd.DataFrame(X[:, 1:], columns=list("abcd")).assign(y=Y, id=range(N))
    model, results, unlearn = avu.fit(table, "y", "id", **options), [], F.unlearn

    def spy(*arguments, **named):
        results.append(unlearn(*arguments, **named))
        return results[-1]

    monkeypatch.setattr(F, "unlearn", spy)
    model.forget(table[:20])
    assert [int(state.n_rows) for state, _ in results] == [N - 20]


@pytest.mark.parametrize("learner", LEARNERS)
@pytest.mark.parametrize("shrunk", [0.0, 0.3, 0.6, 1.5, 3.0])
def test_parameters_far_from_the_optimum_get_an_estimate_that_covers_them(learner, shrunk):
    state, _ = F.summarize(MODEL, shrunk * refit(), X, Y, learner=learner)
    new, info = F.unlearn(MODEL, state, X[:3], Y[:3])
    assert info.status != 0 or nats(new, 3) < info.kl_estimate


@pytest.mark.filterwarnings("error")
def test_states_at_their_mode_are_compared_in_float64_whatever_jax_is_set_to():
    state, other = (F.learn(MODEL, X[i:], Y[i:], learner="mode")[0] for i in (0, 1))
    wanted = F.kl(state, other), F.eubo(MODEL, other, state, X[:1], Y[:1])
    with jax.enable_x64(False):
        found = F.kl(state, other), F.eubo(MODEL, other, state, X[:1], Y[:1])
    np.testing.assert_allclose(found, wanted, rtol=1e-10)


def test_a_repair_on_other_rows_than_the_states_describes_those_rows():
    state, _ = F.learn(MODEL, X, Y, learner="mode")
    new, _ = F.repair(MODEL, state, X[20:], Y[20:])
    assert new.n_rows == N - 20
    np.testing.assert_allclose(new.precision, hessian(refit(20), 20), rtol=1e-4, atol=1e-3)
