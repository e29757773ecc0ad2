"""Adopted scikit-learn models, against scikit-learn's own tightly converged refits."""

import json
import re
import runpy

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import (
    Lasso,
    LinearRegression,
    LogisticRegression,
    LogisticRegressionCV,
    PoissonRegressor,
    Ridge,
    RidgeCV,
)
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MinMaxScaler,
    Normalizer,
    OneHotEncoder,
    StandardScaler,
)

import avu
from tests.conftest import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
N, IDS = 1500, np.arange(1500)
_rng = np.random.default_rng(0)
X = _rng.normal(size=(N, 5)) * [1, 2, 0.5, 1, 3] + [0, 1, -1, 0, 2]
_SCORE = X @ [0.8, -0.4, 1.0, 0.0, 0.2]
WEIGHTS = _rng.choice([0.5, 1.0, 2.3], N)
TARGETS = {
    "binary": _SCORE + _rng.logistic(size=N) > 0.5,
    "classes": np.array(["b", "C", "a"])[np.digitize(_SCORE + _rng.logistic(size=N), [-1, 2])],
    "real": 50 + 3 * _SCORE + _rng.normal(size=N),
    "rate": _rng.poisson(2 * np.exp(_SCORE / 3)) / 2,
}
# The penalties are strong, so that a refit under the old one would show.
CASES = {
    "logistic": (LogisticRegression(C=0.02), "binary"),
    "no penalty": (LogisticRegression(C=np.inf), "binary"),
    "no intercept": (LogisticRegression(C=0.02, fit_intercept=False), "binary"),
    "liblinear": (LogisticRegression(C=0.02, solver="liblinear", intercept_scaling=2), "binary"),
    "class weights": (LogisticRegression(C=0.02, class_weight={True: 4}), "binary"),
    "balanced": (LogisticRegression(C=0.02, class_weight="balanced"), "binary"),
    "softmax": (LogisticRegression(C=0.02), "classes"),
    "balanced softmax": (LogisticRegression(C=0.02, class_weight="balanced"), "classes"),
    "ridge": (Ridge(300), "real"),
    "ridge, no intercept": (Ridge(300, fit_intercept=False), "real"),
    "least squares": (LinearRegression(), "real"),
    "poisson": (PoissonRegressor(alpha=1.0), "rate"),
    "scaled logistic": (make_pipeline(StandardScaler(), LogisticRegression(C=0.005)), "binary"),
    "scaled ridge": (make_pipeline(StandardScaler(), Ridge(500)), "real"),
    "scaled poisson": (make_pipeline(StandardScaler(with_mean=False), PoissonRegressor()), "rate"),
}


def last(estimator):
    return estimator[-1] if isinstance(estimator, Pipeline) else estimator


def fit(estimator, x, y, weights=None, tight=False):
    estimator = clone(estimator)
    if tight and isinstance(own := last(estimator), LogisticRegression | PoissonRegressor):
        solver = "liblinear" if own.solver == "liblinear" else "newton-cholesky"
        own.set_params(tol=1e-12, max_iter=1000, solver=solver)
    prefix = f"{estimator.steps[-1][0]}__" if isinstance(estimator, Pipeline) else ""
    return estimator.fit(x, y, **{} if weights is None else {f"{prefix}sample_weight": weights})


def gap(estimator, other, x=X):
    """The mean squared difference of their linear predictors."""
    call = "decision_function" if hasattr(other, "decision_function") else "predict"
    return np.mean((getattr(estimator, call)(x) - getattr(other, call)(x)) ** 2)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_requests_aim_at_what_scikit_learn_would_fit(name, weighted, tmp_path):
    (estimator, target), weights = CASES[name], WEIGHTS if weighted else None
    y = TARGETS[target]

    def rows(chosen):
        return X[chosen], y[chosen], IDS[chosen], *([WEIGHTS[chosen]] if weighted else [])

    model = avu.adopt(fit(estimator, X, y, weights), X, y, IDS, sample_weight=weights)
    before = model.to_sklearn()
    assert gap(before, fit(estimator, X, y, weights, tight=True)) < 1e-9
    # Rows of one class, so that balanced weights move, in two requests with a file between.
    gone = np.argsort(y, kind="stable")[-60:] if y.dtype.kind != "f" else IDS[:60]
    model.forget(rows(gone[:30]))
    model.save(tmp_path / "m.avu")
    model, kept = avu.load(tmp_path / "m.avu"), np.setdiff1d(IDS, gone)
    receipt = model.forget(rows(gone[30:]))
    refit = fit(estimator, X[kept], y[kept], WEIGHTS[kept] if weighted else None, tight=True)
    after = model.to_sklearn()
    assert type(after) is type(estimator) and gap(after, refit) < gap(before, refit) / 300
    assert model.certify(rows(kept)).kl <= receipt.kl_estimate < 1
    np.testing.assert_array_equal(
        getattr(after, "classes_", 0), getattr(refit, "classes_", 0), strict=True
    )
    model.refit(rows(kept))
    assert gap(model.to_sklearn(), refit) < 1e-9
    # It is an ordinary estimator with the same settings, so it can be fitted again.
    again = fit(after, X[kept], y[kept], WEIGHTS[kept] if weighted else None, tight=True)
    assert gap(again, refit) < 1e-12


@pytest.mark.parametrize("name", ["balanced softmax", "scaled logistic", "poisson"])
def test_learning_and_polishing_follow_the_objective_too(name):
    estimator, y = CASES[name][0], TARGETS[CASES[name][1]]
    model = avu.adopt(fit(estimator, X[40:], y[40:]), X[40:], y[40:], IDS[40:])
    before, whole = model.to_sklearn(), fit(estimator, X, y, tight=True)
    model.learn((X[:40], y[:40], IDS[:40]))
    assert gap(model.to_sklearn(), whole) < gap(before, whole) / 300
    receipt = model.forget(ids=IDS[:400], source=(X, y, IDS), tolerance=1e-9)
    assert receipt.method == "polish"
    assert gap(model.to_sklearn(), fit(estimator, X[400:], y[400:], tight=True)) < 1e-9
    before, rest = model.to_sklearn(), fit(estimator, X[430:], y[430:], tight=True)
    model.forget((X[400:430], y[400:430], IDS[400:430]))
    assert gap(model.to_sklearn(), rest) < gap(before, rest) / 100


@pytest.mark.parametrize(
    ("chooser", "target"),
    [(LogisticRegressionCV(Cs=[0.003, 0.03], cv=3), "classes"), (RidgeCV([200.0, 400.0]), "real")],
)
def test_a_chosen_penalty_is_held_fixed(chooser, target):
    y = TARGETS[target]
    chooser = fit(chooser, X, y)
    model = avu.adopt(chooser, X, y, IDS)
    model.forget((X[:20], y[:20], IDS[:20]))
    plain = Ridge(chooser.alpha_) if target == "real" else LogisticRegression(C=np.mean(chooser.C_))
    after, refit = model.to_sklearn(), fit(plain, X[20:], y[20:], tight=True)
    assert type(after) is type(plain) and gap(after, refit) < gap(chooser, refit) / 300


def test_sparse_rows_are_the_same_rows(monkeypatch):
    monkeypatch.setattr("avu.store.adopted_rows._PART_CELLS", 2000)
    x, y = sparse.csc_matrix(X * (X > 0.5)), TARGETS["binary"]
    model = avu.adopt(fit(LogisticRegression(), x, y), x, y, IDS)
    model.forget((x[:15], y[:15], IDS[:15]))
    model.forget((x[15:30].toarray(), y[15:30], IDS[15:30]))
    refit = fit(LogisticRegression(), x[30:], y[30:], tight=True)
    assert model.certify((x[30:], y[30:], IDS[30:])).kl < 1e-3
    found = model.predict(x)["probability"]
    np.testing.assert_allclose(found, refit.predict_proba(x)[:, 1], atol=2e-3)


def test_a_frames_names_serve_the_command_line_and_the_exported_scaler_has_forgotten(cli, tmp_path):
    table = pd.DataFrame(X, columns=list("abcde")).assign(churned=TARGETS["binary"], customer=IDS)
    x, (pipeline, _) = table[list("abcde")], CASES["scaled logistic"]
    model = avu.adopt(fit(pipeline, x, table.churned), x, table.churned, table.customer)
    model.forget((x[:20][list("edcba")], table.churned[:20], table.customer[:20]))
    model.save(path := tmp_path / "m.avu")
    table[20:40].to_csv(tmp_path / "rows.csv", index=False)
    assert cli("forget", path, tmp_path / "rows.csv")[0] == 0
    assert json.loads(cli("show", path, "--json")[1])["n_rows"] == N - 40
    after, refit = (
        avu.load(path).to_sklearn(),
        fit(pipeline, x[40:], table.churned[40:], tight=True),
    )
    assert list(after.feature_names_in_) == list("abcde") and list(after.named_steps) == list(
        refit.named_steps
    )
    for name in ("mean_", "var_", "scale_", "n_samples_seen_"):
        np.testing.assert_allclose(getattr(after[0], name), getattr(refit[0], name), rtol=1e-9)
    assert gap(after, refit, x) < 1e-6


def test_a_lost_class_leaves_what_scikit_learn_fits_for_two():
    y, estimator = TARGETS["classes"], LogisticRegression(C=0.02, class_weight="balanced")
    model = avu.adopt(fit(estimator, X, y), X, y, IDS)
    model.forget(ids=IDS[y == "a"], source=(X, y, IDS))
    refit = fit(estimator, X[y != "a"], y[y != "a"], tight=True)
    assert list(model.to_sklearn().classes_) == ["C", "b"] and gap(model.to_sklearn(), refit) < 1e-9


def test_frozen_steps_are_applied_named_and_needed_again_after_loading(tmp_path):
    y, pca = TARGETS["binary"], FrozenEstimator(PCA(3).fit(_rng.normal(size=(50, 5))))
    pipeline = make_pipeline(Normalizer(), pca, StandardScaler(), LogisticRegression(C=0.02))
    model = avu.adopt(fit(pipeline, X, y), X, y, IDS)
    assert "the pipeline's PCA is not unlearnt" in model.receipts[0].notes
    for row in range(12):
        model.copy().forget((X[row : row + 1], y[row : row + 1], IDS[row : row + 1]))
    model.forget((X[:30], y[:30], IDS[:30]))
    model.save(path := tmp_path / "m.avu")
    with pytest.raises(avu.InputError, match=r"model=pipeline"):
        avu.load(path).predict(X[:, :3])
    with pytest.raises(avu.InputError, match="adopted behind the steps"):
        avu.load(path, model=fit(LogisticRegression(), X, y))
    after = avu.load(path, model=fit(pipeline, X, y)).to_sklearn()
    assert gap(after, fit(pipeline, X[30:], y[30:], tight=True)) < 1e-6


def test_texts_pass_through_a_vectoriser_that_learns_nothing():
    y = TARGETS["binary"][:300]
    texts = [f"word{i % 17} {'good' if own else 'bad'} other{i % 5}" for i, own in enumerate(y)]
    pipeline = make_pipeline(HashingVectorizer(n_features=64), LogisticRegression())
    model = avu.adopt(fit(pipeline, texts, y), texts, y, IDS[:300])
    before, refit = model.to_sklearn(), fit(pipeline, texts[20:], y[20:], tight=True)
    model.forget((texts[:20], y[:20], IDS[:20]))
    assert gap(model.to_sklearn(), refit, texts) < gap(before, refit, texts) / 50


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (Lasso(), "L1 penalty"),
        (LogisticRegression(solver="saga", penalty="l1"), "L1 penalty"),
        (LogisticRegression(solver="saga", penalty="elasticnet", l1_ratio=0.5), "L1 penalty"),
        (RandomForestClassifier(2), "splits jump"),
        (Ridge(positive=True), "positive=True"),
        (make_pipeline(PCA(2), Ridge()), "'pca', a PCA, learnt from the rows"),
        (make_pipeline(MinMaxScaler(), Ridge()), "'minmaxscaler'.*FrozenEstimator"),
        (make_pipeline(StandardScaler(), Normalizer(), Ridge()), "directly before"),
        (make_pipeline(StandardScaler(), Ridge(fit_intercept=False)), "take up its means"),
        (make_pipeline(FunctionTransformer(lambda x: x - x.mean(0)), Ridge()), "when it is alone"),
    ],
)
def test_what_cannot_forget_is_refused_with_the_reason(estimator, message):
    y = TARGETS["binary"] * 1
    with pytest.raises(avu.InputError, match=message):
        avu.adopt(fit(estimator, X, y), X, y, IDS)


def test_rows_and_options_that_do_not_suit_the_estimator_are_refused():
    y, scaled = TARGETS["binary"], fit(CASES["scaled logistic"][0], X, TARGETS["binary"])
    plain, dependent = fit(LogisticRegression(), X, y), np.column_stack([X, X[:, 0] + X[:, 1]])
    weighted = avu.adopt(fit(plain, X, y, WEIGHTS), X, y, IDS, sample_weight=WEIGHTS)
    for message, call in {
        "not fitted yet": lambda: avu.adopt(Ridge(), X, y, IDS),
        "the estimator has 5": lambda: avu.adopt(plain, X[:, 1:], y, IDS),
        "y has the classes": lambda: avu.adopt(plain, X, np.where(y, 3, 4), IDS),
        "not fitted to these rows": lambda: avu.adopt(scaled, X[:900], y[:900], IDS[:900]),
        "only on dense input": lambda: avu.adopt(scaled, sparse.csr_array(X), y, IDS),
        "leave noise out": lambda: avu.adopt(scaled, X, y, IDS, noise=0.1),
        "several targets": lambda: avu.adopt(Ridge().fit(X, X[:, :2]), X, X[:, :2], IDS),
        "sample_weight": lambda: weighted.forget((X[:2], y[:2], IDS[:2])),
        "from avu.adopt": lambda: avu.fit(X, y, IDS, learner="mode").to_sklearn(),
    }.items():
        with pytest.raises(avu.InputError, match=message):
            call()
    with pytest.raises(avu.ConvergenceError, match="no single best fit"):
        avu.adopt(LinearRegression().fit(dependent, y), dependent, y * 1.0, IDS)


def test_an_adopted_model_can_have_a_proved_bound():
    x, y = X / 10, TARGETS["binary"]
    model = avu.adopt(fit(CASES["class weights"][0], x, y), x, y, IDS, noise=0.05)
    receipt = model.forget((x[:2], y[:2], IDS[:2]))
    assert model.certify((x[2:], y[2:], IDS[2:])).release_kl < receipt.kl_bound < 1


def test_the_example_of_a_pipeline_forgets(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / "sklearn_pipeline.py"))
    before, after = map(float, re.findall(r"within ([\d.]+)", capsys.readouterr().out))
    assert after < before / 3


@pytest.mark.parametrize("seed", range(12))
def test_collinear_columns_without_a_penalty_are_always_refused(seed):
    rng = np.random.default_rng(seed)
    x = np.column_stack([rng.normal(size=300), np.eye(3)[rng.integers(3, size=300)]])
    x = x if seed % 2 else np.column_stack([X[:300], X[:300, 0] + X[:300, 1]])
    with pytest.raises(avu.ConvergenceError, match="no single best fit"):
        avu.adopt(LinearRegression().fit(x, y := x[:, 0] + rng.normal(size=300)), x, y, IDS[:300])


def test_rows_that_are_not_the_estimators_are_noticed_and_an_early_stop_is_polished():
    y = TARGETS["binary"]
    pipeline = make_pipeline(StandardScaler(), LogisticRegression()).fit(X + 20, y)
    for estimator, x, labels in (pipeline[-1], X + 20, y), (pipeline, X + 20, y[::-1]):
        with pytest.raises(avu.InputError, match="worse than no model"):
            avu.adopt(estimator, x, labels, IDS)
    with pytest.warns(avu.AvuWarning, match="moved the estimator far"):
        model = avu.adopt(LogisticRegression(max_iter=1).fit(X, y), X, y, IDS)
    truth = fit(LogisticRegression(), X, y, tight=True)
    np.testing.assert_allclose(model.to_sklearn().coef_, truth.coef_, atol=1e-5)


def test_an_encoder_with_given_categories_learns_nothing(tmp_path):
    frame = pd.DataFrame({"a": X[:, 0], "plan": np.array(list("xyz"))[IDS % 3]})
    y, ids = pd.Series(TARGETS["real"], name="y"), pd.Series(IDS, name="id")

    def pipeline(categories):
        encoder = OneHotEncoder(categories=categories)
        columns = make_column_transformer((encoder, ["plan"]), remainder="passthrough")
        return make_pipeline(columns, Ridge())

    with pytest.raises(avu.InputError, match="give an encoder its categories"):
        avu.adopt(pipeline("auto").fit(frame, y), frame, y, ids)
    model = avu.adopt(pipeline([list("xyz")]).fit(frame, y), frame, y, ids)
    (table := frame.assign(y=y, id=ids))[20:25].to_csv(tmp_path / "rows.csv", index=False)
    with pytest.raises(avu.InputError, match="give them as a frame"):
        model.forget(tmp_path / "rows.csv")
    model.forget(table[:20])
    refit = pipeline([list("xyz")]).fit(frame[20:], y[20:])
    np.testing.assert_allclose(model.to_sklearn().predict(frame), refit.predict(frame), atol=1e-5)
