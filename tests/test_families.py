"""Each further family against SciPy's densities and statsmodels' fits, and as a user meets it."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import special, stats
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.miscmodels.tmodel import TLinearModel

import avu
from avu import functional as F
from avu.core.rows import Rows
from avu.models.families import Gamma, NegativeBinomial, Ordinal, StudentT
from avu.models.glm import Binomial, Logistic, Probit
from avu.research.training.likelihoods import GroupedTables, RandomIntercepts, RandomLoss
from avu.research.training.simulation import Shape, Simulator
from tests.problems import textbook_kl

N = 500
FAMILIES = {
    "probit": {"model": "probit"},
    "binomial": {"model": "logistic", "trials": "n"},
    "negative_binomial": {"model": "negative_binomial"},
    "gamma": {"model": "gamma"},
    "student_t": {"model": "student_t"},
    "ordinal": {"model": "ordinal"},
}
each_family = pytest.mark.parametrize("family", FAMILIES)


def table(family):
    rng = np.random.default_rng(1)
    a, b, shift = rng.normal(size=(3, N)) * [[1], [2], [0.4]]
    t, n = 0.5 + 0.6 * a - 0.2 * b + shift, rng.integers(0, 12, N)
    y = {
        "probit": lambda: 1 * (t + rng.normal(size=N) > 0),
        "binomial": lambda: rng.binomial(n, special.expit(t)),
        "negative_binomial": lambda: rng.poisson(np.exp(t) * rng.gamma(2, 0.5, N)),
        "gamma": lambda: np.exp(t) * rng.gamma(3, 1 / 3, N),
        "student_t": lambda: t + 0.5 * rng.standard_t(4, N),
        "ordinal": lambda: np.digitize(t + rng.logistic(size=N), [0, 0.8, 2]),
    }[family]()
    return pd.DataFrame({"id": range(N), "a": a, "b": b, "shift": shift, "n": n, "y": y})


def fit(family, frame, **options):
    named = {"features": ["a", "b"], "offset": "shift"} | FAMILIES[family] | options
    return avu.fit(frame, "y", "id", **named)


def outcome(family, t, shapes, n):
    """SciPy's distribution of y. The last axis of `shapes` lists them."""
    scale = np.exp(shapes[..., 0]) if shapes.shape[-1] else None
    return {
        "probit": lambda: stats.bernoulli(special.ndtr(t)),
        "binomial": lambda: stats.binom(n, special.expit(t)),
        "negative_binomial": lambda: stats.nbinom(scale, scale / (scale + np.exp(t))),
        "gamma": lambda: stats.gamma(scale, scale=np.exp(t) / scale),
        "student_t": lambda: stats.t(4, t, scale),
    }[family]()


def class_chances(t, shapes):
    cuts = np.cumsum(np.exp(shapes), -1)
    above = special.expit(t[..., None] - np.concatenate([0 * cuts[..., :1], cuts], -1))
    return -np.diff(above, prepend=1, append=0)


MODELS = dict(
    zip(
        FAMILIES,
        [Probit(), Binomial(Logistic()), NegativeBinomial(), Gamma(), StudentT(), Ordinal(4)],
        strict=True,
    )
)


def rows_of(family, n=20):
    frame = table(family)[:n]
    x = np.column_stack([np.ones(n), frame[["a", "b"]]])
    return Rows.of(x, frame.y, frame["shift"], frame.n if family == "binomial" else None)


@each_family
def test_losses_match_scipy(family, float64):
    model, rows = MODELS[family], rows_of(family)
    w = np.linspace(0.4, -0.3, model.n_parameters(3))
    t = rows.x @ w[:3] + rows.offset
    if family == "ordinal":
        expected = np.log(class_chances(t, w[3:])[range(20), rows.y.astype(int)])
    else:
        found = outcome(family, t, w[3:], rows.known)
        expected = (found.logpmf if hasattr(found.dist, "pmf") else found.logpdf)(rows.y)
    np.testing.assert_allclose(-model.losses(w, rows), expected, rtol=1e-8, atol=1e-12)


def simulated(model):
    source = (
        GroupedTables(20) if isinstance(model, RandomIntercepts) else Simulator(20, raw_share=0)
    )
    return model, source.draw(np.random.default_rng(3), model, Shape(9, 20, 1, 1)).rows


@pytest.mark.parametrize(
    "case",
    [*FAMILIES, RandomLoss(), RandomIntercepts(True, True), RandomIntercepts(False, False)],
    ids=str,
)
def test_expected_derivatives_match_sampled_automatic_derivatives(case, float64):
    model, rows = (MODELS[case], rows_of(case)) if case in FAMILIES else simulated(case)
    rng, prior = np.random.default_rng(0), model.prior(rows.x.shape[1], 1.0).dense()
    size = prior.mean.size
    root = 0.1 * rng.normal(size=(size, size)) / np.sqrt(size)
    mean, covariance = 0.2 * rng.normal(size=size), root @ root.T + 0.004 * np.eye(size)
    draws = stats.qmc.MultivariateNormalQMC(mean, covariance, rng=0).random(8192)

    def total(w):
        beyond_gaussian = prior.log_density(w) - model.log_prior(prior, w)
        return rows.weight @ model.losses(w, rows) + beyond_gaussian

    def ours():
        parts = (kind(mean, covariance, rows) for kind in (model.moments, model.higher))
        moments, higher = (model.with_penalty(part, mean, covariance) for part in parts)
        return *moments, higher.third

    derivatives = (total, jax.grad(total), jax.hessian(total), jax.jacfwd(jax.hessian(total)))

    def means(batch):
        return [jax.vmap(f)(batch).mean(0) for f in derivatives]

    sampled = [part.mean(0) for part in jax.lax.map(means, draws.reshape(-1, 32, size))]
    for value, truth in zip(jax.jit(ours)(), sampled, strict=True):
        assert np.abs(value - truth).max() <= 3e-3 * np.abs(truth).max()


def maximum_likelihood(family, frame):
    """statsmodels' estimates in our parameters, and its standard errors for the slopes."""
    x, y, shift = sm.add_constant(frame[["a", "b"]]).to_numpy(), frame.y, frame["shift"].to_numpy()
    links, quiet = sm.families.links, {"disp": 0, "maxiter": 500, "method": "bfgs"}
    if family == "ordinal":
        found = OrderedModel(y.to_numpy(), x[:, 1:], shift, "logit").fit(**quiet)
        return np.r_[-found.params[2], found.params[:2], found.params[3:]], found.bse[:2]
    if family == "negative_binomial":
        found = sm.NegativeBinomial(y.to_numpy(), x, offset=shift).fit(**quiet)
        return np.r_[found.params[:3], -np.log(found.params[3])], found.bse[1:3]
    if family == "student_t":
        found = TLinearModel(y.to_numpy() - shift, x, fix_df=4).fit(**quiet)
        return np.r_[found.params[:3], np.log(abs(found.params[3]))], found.bse[1:3]
    if family == "gamma":
        found = sm.GLM(y.to_numpy(), x, sm.families.Gamma(links.Log()), shift).fit()
        shape = stats.gamma.fit(y / found.mu, floc=0)[0]
        return np.r_[found.params, np.log(shape)], found.bse[1:]
    link = links.Probit() if family == "probit" else links.Logit()
    kept = (frame.n > 0).to_numpy() | (family == "probit")
    y = np.column_stack([y, (1 if family == "probit" else frame.n) - y])
    found = sm.GLM(y[kept], x[kept], sm.families.Binomial(link), shift[kept]).fit()
    return found.params, found.bse[1:]


@each_family
def test_a_fit_under_a_wide_prior_matches_statsmodels(family):
    frame = table(family)
    posterior = fit(family, frame, prior_scale=30).posterior
    estimates, errors = maximum_likelihood(family, frame)
    sds = np.sqrt(np.diag(posterior.covariance))
    # A posterior mean is about 1 / sqrt(n) standard deviations from the mode, for each parameter.
    assert np.abs((posterior.mean - estimates) / sds).max() < 0.2
    np.testing.assert_allclose(sds[1:3], errors, rtol=0.07)


@each_family
@pytest.mark.filterwarnings("error::avu.AvuWarning")
def test_the_network_serves_a_saved_model_and_beats_the_cubic_step(family, tmp_path):
    frame = table(family)
    fit(family, frame).save(tmp_path / "m.avu")
    model, erased = avu.load(tmp_path / "m.avu"), frame.nlargest(30, "a")
    refit, closed = fit(family, frame.drop(erased.index)).posterior, model.copy()
    closed.forget(erased, "cubic")
    receipt = model.forget(erased)
    kl = textbook_kl(model.posterior, refit)
    assert receipt.method == "avu" and kl < textbook_kl(closed.posterior, refit) / 2
    assert kl / 3 < receipt.kl_estimate < 100 * kl


@each_family
def test_predictions_match_draws_of_the_posterior(family):
    frame, rng = table(family), np.random.default_rng(0)
    model, new = fit(family, frame), frame[:3].drop(columns=["y", "n"])
    found, (_, mean, covariance) = model.predict(new, 0.8), vars(model.posterior).values()
    draws = rng.multivariate_normal(mean, covariance, 100_000)
    t = draws[:, :3] @ np.column_stack([np.ones(3), new[["a", "b"]]]).T + new["shift"].to_numpy()
    if family == "ordinal":
        chances = class_chances(t, draws[:, None, 3:])
        np.testing.assert_allclose(found.filter(like="probability"), chances.mean(0), atol=1e-3)
        np.testing.assert_allclose(
            found.filter(like="upper"), np.quantile(chances, 0.9, 0), atol=0.01
        )
        return
    outcomes = outcome(family, t, draws[:, None, 3:], 1)
    expected = outcomes.mean()
    columns = np.column_stack([expected.mean(0), *np.quantile(expected, [0.1, 0.9], 0)])
    np.testing.assert_allclose(found.iloc[:, 1:4], columns, rtol=3e-3, atol=2e-3)
    if "outcome_lower" in found:
        step = family == "negative_binomial"
        for end, share in ((found.outcome_lower, 0.1), (found.outcome_upper, 0.9)):
            below, at = (outcomes.cdf(end.to_numpy() - less).mean(0) for less in (step, 0))
            assert (below < share + 2e-3).all() and (at > share - 2e-3).all()
    else:
        assert family in ("probit", "binomial")


def test_a_large_offset_is_the_same_as_subtracting_it_from_the_target():
    frame = table("student_t")
    moved = frame.assign(shift=frame["shift"] + 1000, y=frame.y + 1000)
    plain = frame.assign(y=frame.y - frame["shift"])
    models = [
        fit("student_t", *pair[:1], **pair[1]) for pair in ((moved, {}), (plain, {"offset": None}))
    ]
    for model, source in zip(models, (moved, plain), strict=True):
        model.forget(source[:30])
    assert textbook_kl(*(model.posterior for model in models)) < 1e-9


def test_a_binomial_is_its_trials_written_out_one_by_one(float64):
    rows, model = rows_of("binomial", 60), F.model("probit", 3)
    whole, _ = F.learn(model, rows.x, rows.y, trials=rows.known)
    twice = np.vstack([rows.x, rows.x]), np.repeat([1, 0], 60), np.r_[rows.y, rows.known - rows.y]
    assert F.kl(whole, F.learn(model, *twice)[0]) < 1e-12
    assert F.learn(model, rows.x, rows.y + 1, trials=rows.y)[1].status != 0


def test_ordinal_classes_follow_their_declared_or_numeric_order():
    frame, words = table("ordinal"), np.array(["poor", "fair", "good", "best"])
    numbered = fit("ordinal", frame)
    declared = frame.assign(y=pd.Categorical(words[frame.y], words, ordered=True))
    tens = frame.assign(y=frame.y + 8)
    for other in (fit("ordinal", declared), fit("ordinal", tens, categorical=["y"])):
        np.testing.assert_allclose(other.posterior.mean, numbered.posterior.mean)
    assert fit("ordinal", declared).posterior.names[3:] == ["log_gap:fair", "log_gap:good"]
    with pytest.raises(avu.InputError, match="order is not known"):
        fit("ordinal", frame.assign(y=words[frame.y]))


@pytest.mark.parametrize(
    ("family", "change", "options", "words"),
    [
        ("binomial", {"y": 12}, {}, "12 is more than the trials in 'n'"),
        ("binomial", {"y": 0.5}, {}, "give the number of successes"),
        ("binomial", {"n": 20.5}, {}, "20.5 is no count"),
        ("binomial", {"n": np.nan}, {}, "missing"),
        ("binomial", {}, {"model": "poisson"}, "trials belong to the logistic and probit"),
        ("binomial", {}, {"trials": None}, "name the trials"),
        ("gamma", {"y": 0}, {}, "0 is not positive"),
        ("negative_binomial", {"y": -1}, {}, "-1 is not a count"),
        ("ordinal", {}, {"model": "softmax"}, "no offset"),
    ],
)
def test_an_impossible_row_or_setting_is_named(family, change, options, words):
    frame = table(family).astype(dict.fromkeys(change, float))
    frame.loc[7, list(change)] = list(change.values())
    with pytest.raises(avu.InputError, match=words):
        fit(family, frame, **options)


def test_a_row_with_other_trials_is_not_the_fitted_row(cli, tmp_path):
    frame, (data, rows, path) = table("binomial"), (tmp_path / n for n in ("a.csv", "b.csv", "m"))
    frame.to_csv(data, index=False)
    options = ["--target", "y", "--id", "id", "--trials", "n", "--offset", "shift"]
    assert cli("fit", data, *options, "--out", path)[0] == 0
    frame[:30].assign(n=frame.n + 1).to_csv(rows, index=False)
    status, _, err = cli("forget", path, rows)
    assert status == 2 and "not in the model" in err
    assert avu.load(path).refit(frame).n_rows == N
    assert textbook_kl(avu.load(path).posterior, fit("binomial", frame).posterior) < 1e-9
