"""Cross-validation against closed forms and quadrature."""

import json
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import arviz_stats
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy.special import gammaln, logsumexp
from scipy.stats import lognorm

import avu
from avu.core.averages import smooth
from avu.core.rows import Rows
from avu.crossval import weighing
from avu.crossval.quantities import scored_by
from avu.crossval.result import to_record
from avu.crossval.weighing import from_bridge, from_weights
from avu.models.numpyro_program import Program
from avu.models.numpyro_tracing import Argument, Latent, Layout
from tests import programs

pytestmark = pytest.mark.filterwarnings("ignore::avu.AvuWarning")
AXIS = np.linspace(-4, 5, 451)
POINTS = np.stack(np.meshgrid(AXIS, AXIS, indexing="ij"), -1).reshape(-1, 2)


def counts():
    """Overdispersed, with an outlier far out, so that plain PSIS fails."""
    rng = np.random.default_rng(0)
    x = np.r_[rng.normal(size=29), 3.0]
    y = np.r_[rng.poisson(np.exp(1 + 0.3 * x[:29]) * rng.gamma(2, 0.5, 29)), 60]
    days = pd.date_range("2024-01-01", periods=30).astype(str)[rng.permutation(30)]
    return pd.DataFrame({"x": x, "y": y, "day": days}, index=[f"r{i}" for i in rng.permutation(30)])


def evidence(rows, intercept_scale=10.0):
    predictor = POINTS[:, :1] + POINTS[:, 1:] * rows.x.to_numpy()
    y = rows.y.to_numpy()
    prior = -((POINTS / [intercept_scale, 1]) ** 2).sum(1) / 2
    return logsumexp((y * predictor - np.exp(predictor) - gammaln(y + 1)).sum(1) + prior)


def validate(table=None, **options):
    options = {"model": "poisson", "standardize": False, "features": ["x"], **options}
    return avu.cross_validate(counts() if table is None else table, "y", **options)


@pytest.fixture(scope="module")
def loo():
    return validate()


def test_leave_one_out_is_right_where_plain_psis_fails(loo):
    table, whole = counts(), evidence(counts())
    truth = [whole - evidence(table.drop(index=label)) for label in table.index]
    assert list(loo.pointwise.index) == list(table.index)
    np.testing.assert_allclose(loo.pointwise, truth, atol=0.03)
    assert loo.elpd == pytest.approx(sum(truth), abs=0.1)
    assert loo.se == pytest.approx(np.sqrt(30) * np.std(truth, ddof=1), rel=0.01)
    assert loo.folds.pareto_k_before.iloc[-1] > 0.7
    assert (loo.n_refits, loo.n_failed, loo.influential(1).index[0]) == (0, 0, table.index[-1])


def test_the_intercept_has_the_prior_that_is_asked_for():
    table = counts().assign(part=list("cab") * 10)
    result = validate(table, folds="part", intercept_scale=0.2)
    truth, usual = (
        np.array([evidence(table, scale) - evidence(table[table.part != p], scale) for p in "cab"])
        for scale in (0.2, 10.0)
    )
    np.testing.assert_allclose(result.pointwise, truth, atol=0.05)
    assert np.abs(truth - usual).max() > 0.5


def test_the_limit_for_pareto_k_depends_on_the_number_of_draws(loo):
    """The weights are the quantiles of a Pareto distribution whose k is 0.67."""
    for count, limit in ((400, 0.616), (4000, 0.7)):
        weights = smooth(-0.67 * np.log((np.arange(count) + 0.5) / count))
        assert weights.effective_size > 50 and 0.616 < weights.pareto_k < 0.7
        assert weights.reliable == (count == 4000)
        assert replace(loo, n_draws=count).to_arviz().good_k == pytest.approx(limit, abs=1e-3)


@pytest.mark.usefixtures("float64")
def test_a_transformed_target_is_scored_in_its_own_units_and_another_quantity_is_refused(loo):
    def location(y, transform=jnp.log):
        numpyro.sample("y", dist.Normal(numpyro.sample("w", dist.Normal()), 1), obs=transform(y))

    rng = np.random.default_rng(0)
    logs = 1 + rng.normal(size=12)
    draws = {"w": rng.normal(logs.sum() / 13, 13**-0.5, (4, 1000))}
    result = avu.cross_validate({"y": np.exp(logs)}, "y", model=location, draws=draws, refit=False)
    truth = lognorm.logpdf(np.exp(logs), (13 / 12) ** 0.5, scale=np.exp((logs.sum() - logs) / 12))
    np.testing.assert_allclose(result.pointwise, truth, atol=0.05)
    assert result.quantity == loo.quantity

    rows = Rows.of(np.ones((12, 1)), np.exp(logs))
    arguments = (Argument("y", "real", 1, 2),)
    layout = Layout(2, arguments, (), ("y",), 1.0, (Latent("w", (), (), ""),))
    capped = Program(partial(location, transform=lambda y: jnp.minimum(y, 3)), layout)
    other = replace(result, quantity=scored_by(capped, rows, np.zeros(1)).quantity)
    with pytest.raises(avu.InputError, match="observe different quantities"):
        avu.compare({"logged": result, "capped": other})


def test_named_folds_and_random_folds():
    table = counts().assign(part=list("cab") * 10)
    result = validate(table, folds="part")
    assert list(result.pointwise.index) == ["c", "a", "b"]
    truth = [evidence(table) - evidence(table[table.part != part]) for part in "cab"]
    np.testing.assert_allclose(result.pointwise, truth, atol=0.05)
    assert validate(table, folds=3, group="part").elpd == pytest.approx(sum(truth), abs=0.1)
    assert validate(folds=3).folds.n_rows.tolist() == [10, 10, 10]


@pytest.mark.parametrize("horizon", [1, 3])
def test_leave_future_out_on_unsorted_dates(horizon):
    result, ordered = validate(time="day", horizon=horizon), counts().sort_values("day")
    truth = [
        evidence(ordered[: t + horizon]) - evidence(ordered[:t]) for t in range(20, 31 - horizon)
    ]
    assert list(result.pointwise.index) == list(ordered.day[20 : 31 - horizon])
    np.testing.assert_allclose(result.pointwise, truth, atol=0.06)


def test_folds_that_still_fail_are_refitted_or_flagged(loo, monkeypatch):
    monkeypatch.setattr(
        weighing,
        "from_weights",
        lambda method, weights, order: from_weights(method, weights * np.nan, order),
    )
    table = counts().assign(part=list("cab") * 10)
    with pytest.warns(avu.AvuWarning, match="3 folds.* fail"):
        flagged = validate(table, folds="part", refit=False)
    assert (flagged.n_failed, flagged.n_refits, np.isnan(flagged.elpd)) == (3, 0, True)
    assert flagged.to_arviz().warning
    refitted = validate(table, folds="part")
    assert (refitted.n_refits, set(refitted.folds.method)) == (3, {"refit"})
    truth = [evidence(table) - evidence(table[table.part != part]) for part in "cab"]
    np.testing.assert_allclose(refitted.pointwise, truth, atol=0.03)


def test_a_bridge_without_overlap_does_not_pass():
    noise = np.random.default_rng(0).normal(size=(2, 4000))
    assert from_bridge(noise[0] - 0.5, noise[1] + 0.5).log_predictive == pytest.approx(0, abs=0.04)
    assert not from_bridge(9 * noise[0] - 40, 9 * noise[1] + 40).passed
    assert not from_bridge(noise[0] * np.nan, noise[1]).passed


def test_random_intercepts_by_group_give_the_closed_form():
    table = programs.clinics_table()
    model = avu.from_numpyro(programs.clinics, ["y", "second"])
    result = avu.cross_validate(table, id="id", model=model, group="clinic", missing="keep")
    assert list(result.pointwise.index) == list(table.clinic.unique())
    whole = programs.clinics_exact(table)[2]
    truth = [
        whole - programs.clinics_exact(table[table.clinic != name])[2]
        for name in result.pointwise.index
    ]
    np.testing.assert_allclose(result.pointwise, truth, atol=1e-5)
    assert (result.folds.n_rows["lone"], result.likelihood) == (1, "continuous")


def test_a_linear_model_in_its_own_units_with_a_category_in_one_group_only():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"site": np.repeat([7, 3, 5], 12), "kind": ["odd"] * 2 + ["usual"] * 34})
    table["y"] = 200 + 40 * rng.normal(size=36)
    result = avu.cross_validate(table, "y", model="linear", group="site")
    # Each column is multiplied by the standard deviation of its coefficient's prior.
    x = np.column_stack([np.full(36, 10.0), table.kind == "odd", table.kind == "usual"])
    y, log_sigma = (
        ((table.y - table.y.mean()) / table.y.std(ddof=0)).to_numpy(),
        np.linspace(-2, 2, 801),
    )

    def evidence(keep):
        values, vectors = np.linalg.eigh(x[keep] @ x[keep].T)
        variances = values + np.exp(2 * log_sigma)[:, None]
        terms = (y[keep] @ vectors) ** 2 / variances + np.log(
            2 * np.pi * variances * table.y.var(ddof=0)
        )
        return logsumexp(-(terms.sum(1) + log_sigma**2) / 2)

    truth = [evidence(table.site > 0) - evidence(table.site != site) for site in (7, 3, 5)]
    assert (list(result.pointwise.index), result.likelihood) == ([7, 3, 5], "continuous")
    np.testing.assert_allclose(result.pointwise, truth, atol=0.07)


def test_comparing_pairs_the_folds_and_agrees_with_arviz(loo, tmp_path):
    results = {"wide": loo, "tight": validate(prior_scale=0.2)}
    table, theirs = (
        avu.compare(results),
        arviz_stats.compare({name: r.to_arviz() for name, r in results.items()}),
    )
    gaps = results[table.index[1]].pointwise - results[table.index[0]].pointwise
    assert list(table.index) == list(theirs.index)
    assert table.difference.iloc[1] == pytest.approx(gaps.sum())
    assert table.difference_se.iloc[1] == pytest.approx(np.sqrt(30) * gaps.std())
    for other in (validate(folds=3), validate(counts()[::-1])):
        with pytest.raises(avu.InputError, match="different folds"):
            avu.compare({"a": loo, "b": other})


def test_ranking_probabilities_against_densities_warns(loo, tmp_path, cli):
    linear = replace(loo, likelihood="continuous")
    with pytest.warns(avu.AvuWarning, match="discrete in 'poisson', but continuous in 'linear'"):
        avu.compare({"poisson": loo, "linear": linear})
    records = {"a": to_record(loo), "b": to_record(linear), "older": to_record(linear)}
    del records["older"]["likelihood"]
    for name, record in records.items():
        (tmp_path / name).write_text(json.dumps(record))
    assert "compare models of one kind" in cli("compare", tmp_path / "a", tmp_path / "b")[2]
    assert cli("compare", tmp_path / "a", tmp_path / "older")[::2] == (0, "")
    with warnings.catch_warnings(action="error"):
        avu.compare({"a": loo, "b": loo})


def test_only_an_autoregression_takes_its_time_as_its_id(tmp_path, monkeypatch):
    def stop(frame, *_, **__):
        raise LookupError(frame.schema.id)

    monkeypatch.setattr("avu.crossval.validate.fit_state", stop)
    monkeypatch.chdir(tmp_path)
    Path("area.py").write_text("from tests.programs import logistic")
    table = pd.DataFrame({"t": range(30), "y": [0, 1] * 15})
    for model, features, id in (("area.py:logistic", ["t"], None), ("ar2", None, "t")):
        with pytest.raises(LookupError, match=f"^{id}$"):
            avu.cross_validate(table, "y", model=model, features=features, time="t")


def test_the_command_line(loo, tmp_path, cli):
    counts().to_csv(data := tmp_path / "counts.csv", index_label="row")
    command = (
        "cv",
        data,
        "--target",
        "y",
        "--model",
        "poisson",
        "--features",
        "x",
        "--id",
        "row",
        "--no-standardize",
    )
    status, output, _ = cli(*command, "--json", "--plot", tmp_path / "k.png")
    record = json.loads(output)
    assert (status, record["labels"], record["n_refits"]) == (0, list(counts().index), 0)
    assert record["elpd"] == pytest.approx(loo.elpd, abs=0.05)
    assert (tmp_path / "k.png").read_bytes().startswith(b"\x89PNG")
    (tmp_path / "a.json").write_text(output)
    (tmp_path / "b.json").write_text(cli(*command, "--prior-scale", "0.2", "--json")[1])
    assert "difference" in cli("compare", tmp_path / "a.json", tmp_path / "b.json")[1]
    assert cli("compare", tmp_path / "a.json", data)[0] == 2
    assert counts().index[-1] in cli(*command)[1]


def test_a_version_1_record_opens(cli):
    path = Path(__file__).parent / "fixtures" / "cv-v1.json"
    status, output, _ = cli("compare", path, f"{path.parent}/../fixtures/cv-v1.json", "--json")
    assert status == 0
    assert json.loads(output)[str(path)]["elpd"] == pytest.approx(
        json.loads(path.read_text())["elpd"]
    )


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"g": ["a", None] * 15}, {"group": "g"}, "row 1 .*'g': the label is missing"),
        ({"g": [1.0, np.nan] * 15}, {"group": "g"}, "label is missing"),
        ({"g": "a"}, {"group": "g"}, "only one"),
        ({}, {"group": "clinic"}, "no column 'clinic'"),
        ({}, {"folds": 31}, "from 2 to 30"),
        ({}, {"time": "day", "min_train": 29}, "too few"),
        ({"t": ["May", "June"] * 15}, {"time": "t"}, "cannot be put in order"),
        ({}, {"time": "day", "folds": 3}, "choose one"),
        ({"y": -1}, {}, "not a count"),
    ],
)
def test_bad_folds_are_refused_by_name(columns, options, message):
    with pytest.raises(avu.InputError, match=message):
        validate(counts().assign(**columns), **options)
