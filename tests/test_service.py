"""Erasure as a service runs it: IDs, additions, corrections, gaps, formulas and weights."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import avu
from avu.estimators import Classifier, Regressor
from tests import programs
from tests.problems import customers

pytestmark = pytest.mark.filterwarnings("ignore::avu.AvuWarning")

TABLE = customers()
# The gaps are informative, so their fill value matters.
GAPPY = TABLE.assign(age=TABLE["age"].where((TABLE.index % 5 > 0) | (TABLE["y"] == "no")))


def fit(table=TABLE, **options):
    return avu.fit(table, None if "formula" in options else "y", "customer", **options)


def kl(model, other):
    """From the posteriors in raw units alone, so no coordinates of the package are trusted."""
    q, p = model.posterior, other.posterior
    assert q.names == p.names
    whiten = np.linalg.inv(np.linalg.cholesky(p.covariance))
    ratios, gap = np.linalg.eigvalsh(whiten @ q.covariance @ whiten.T), whiten @ (q.mean - p.mean)
    return ((ratios - 1 - np.log(ratios)).sum() + gap @ gap) / 2


def stored(model, path):
    model.save(path, overwrite=True)
    with zipfile.ZipFile(path) as archive:
        return b"".join(map(archive.read, archive.namelist()))


@pytest.fixture(scope="module")
def base():
    return fit()


@pytest.fixture
def model(base):
    return base.copy()


@pytest.mark.parametrize("kind", ["frame", "csv", "folder"])
@pytest.mark.usefixtures("unmasked")
def test_ids_are_looked_up_in_a_source(model, kind, tmp_path):
    source, by_rows = TABLE, model.copy()
    if kind == "csv":
        TABLE.to_csv(source := tmp_path / "data.csv", index=False)
    if kind == "folder":
        for i in range(3):
            TABLE[i::3].to_parquet((source := tmp_path) / f"part{i}.parquet")
    assert "c00007" in model
    receipt = model.forget(ids=["c00007", "c00042", "c00007"], source=source, reference="T-1")
    by_rows.forget(TABLE.loc[[7, 42]])
    assert (receipt.n_erased, receipt.reference, "c00007" in model) == (2, "T-1", False)
    np.testing.assert_allclose(model.posterior.mean, by_rows.posterior.mean, rtol=1e-6)
    content = stored(model, tmp_path / "m.avu")
    assert b"c00007" not in content
    assert avu.load(tmp_path / "m.avu").receipts[-1] == receipt


def test_every_unknown_row_is_listed_and_an_edited_one_is_never_skipped(model, tmp_path):
    model.forget(TABLE[:1])
    request = TABLE[:6].copy()
    request.loc[1, "age"] += 1
    request.loc[2, ["customer", "plan"]] = "stranger", "gold"
    request.loc[3, ["customer", "age"]] = "dropped", np.nan
    with pytest.raises(avu.InputError, match="c00000.*gold.*missing.*c00001.*edited") as caught:
        model.forget(request)
    assert caught.value.unknown == ["c00000", "stranger", "dropped"]
    with pytest.raises(avu.InputError, match="edited") as caught:
        model.forget(request, unknown="skip")
    assert (caught.value.edited, model.n_rows) == (["c00001"], 299)
    receipt = model.forget(request.drop(1), unknown="skip")
    assert (receipt.n_erased, receipt.n_skipped) == (2, 3)
    assert receipt.skipped == ("c00000", "stranger", "dropped")
    assert b"stranger" not in stored(model, tmp_path / "m.avu")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ids": ["c00001"]}, "keeps no copy.*source="),
        ({}, "either the rows"),
        ({"rows": TABLE[:1], "ids": ["c00001"], "source": TABLE}, "either the rows"),
        ({"ids": ["a", "c00001", "b"], "source": TABLE}, "'a', ID 'b' are not in the model"),
        ({"ids": ["c00001"], "source": TABLE[2:], "unknown": "skip"}, "not in the source"),
        ({"ids": "c00001", "source": TABLE.assign(age=1.0), "unknown": "skip"}, "edited"),
        ({"ids": "c00001", "source": TABLE.drop(columns="customer")}, "no column 'customer'"),
        ({"ids": "c00001", "source": TABLE.set_index("customer")}, "reset_index"),
        ({"ids": [["c00001"]], "source": TABLE, "unknown": "skip"}, "one number or text"),
        ({"rows": np.ones((1, 3)), "method": np.ones(1)}, r"as one table, \(x, y\)"),
        ({"rows": TABLE[:1], "unknown": "ignore"}, "'refuse' or 'skip'"),
        ({"rows": TABLE[:1], "reference": "x" * 2000}, "characters in a reference"),
    ],
)
def test_a_bad_request_names_its_cause_and_changes_nothing(model, arguments, message):
    with pytest.raises(avu.InputError, match=message):
        model.forget(**arguments)
    assert (model.n_rows, len(model.receipts)) == (300, 1)


def test_whole_numbers_as_ids_are_found_however_they_are_given():
    table = TABLE.assign(customer=np.arange(-5, 295))
    model = fit(table)
    given = [0, "-3", np.array(4), [5.0, np.int8(6)], {"customer": [7]}, range(8, 10)]
    assert [model.forget(ids=ids, source=table).n_erased for ids in given] == [1, 1, 1, 2, 1, 2]
    assert model.forget(ids=b"18", source=table, unknown="skip").n_erased == 1  # not 49 and 56
    gone = [id for id in table["customer"] if id not in model]
    assert gone == [-3, 0, 4, 5, 6, 7, 8, 9, 18] and None not in model and "010" not in model


@pytest.mark.parametrize("family", ["logistic", "softmax", "linear"])
def test_adding_rows_is_close_to_a_fit_with_them(family):
    table = customers(model=family)
    model, whole = fit(table[:280], model=family), fit(table, model=family)
    before, receipt = kl(model, whole), model.learn(table[280:], reference="batch")
    assert (receipt.n_added, receipt.n_erased, receipt.n_rows) == (20, 0, 300)
    assert kl(model, whole) < min(before / 300, receipt.kl_estimate)
    model.forget(table[290:])
    assert model.certify(table[:290]).kl < 1e-3


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"standardize": False},
        {"statistic": "sketch"},
        {"formula": "y ~ age * plan"},
        {"learner": "mode"},
    ],
    ids=str,
)
def test_a_new_category_and_a_first_gap_get_parameters(options, tmp_path):
    table = TABLE.assign(age=(TABLE["age"] - 45) / 12, spend=TABLE["spend"] / 170)
    table.loc[294:, "plan"], table.loc[[292, 293], "age"] = "gold", np.nan
    options = options | {"missing": "indicator"}
    model = fit(table[:292], **options)
    model.learn(table[292:])
    model.save(tmp_path / "m.avu")
    limit = 0.3 if "learner" in options else 0.02  # a mode takes one step from zero
    assert kl(avu.load(tmp_path / "m.avu"), fit(table, **options)) < limit


def test_rows_join_a_model_of_draws():
    table = TABLE[["customer", "age", "y"]][:100]
    model, whole = fit(table[:70], learner="nuts", seed=1), fit(table, learner="nuts", seed=2)
    before = kl(model, whole)
    model.learn(table[70:])
    assert kl(model, whole) < before / 4


def test_a_numpyro_model_takes_rows_and_a_changed_table():
    table, own = programs.clinics_table(), avu.from_numpyro(programs.clinics, ["y", "second"])
    options = {"id": "id", "model": own, "missing": "keep"}
    model, whole = avu.fit(table[4:], **options), avu.fit(table, **options)
    model.learn(table[:4])
    assert kl(model, whole) < 1e-8  # it is conjugate
    today = table[1:].assign(clinic=table["clinic"].replace("lone", "new"))
    with pytest.raises(avu.InputError, match="'new' is new"):
        model.learn(today[-1:])
    receipt = model.refit(today, allow_changes=True)
    assert (receipt.n_changed, receipt.n_erased) == (1, 1)
    assert kl(model, avu.fit(today, **options)) < 1e-8


def test_a_series_gains_rows_only_by_a_refit():
    series = pd.DataFrame({"t": range(40), "y": np.random.default_rng(0).normal(size=40)})
    model = avu.fit(series[:30], "y", "t", "ar2")
    with pytest.raises(avu.InputError, match="allow_changes=True"):
        model.learn(series[30:])
    assert model.refit(series, allow_changes=True).n_added == 10
    assert kl(model, avu.fit(series, "y", "t", "ar2")) < 1e-9


def test_a_constant_column_can_start_to_vary():
    table = TABLE.assign(spend=np.where(TABLE.index < 290, 5e4, 100 * TABLE["spend"]))
    model = fit(table[:290])
    model.learn(table[290:])
    assert kl(model, fit(table)) < 2e-3


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (TABLE[:2], "in the model already"),
        (TABLE[:2].assign(customer="new", plan="Plus"), "'Plus' is nearly 'plus'"),
        (TABLE[:2].assign(customer="new", y="maybe"), "'maybe' is new.*allow_changes=True"),
        (GAPPY.assign(customer="new"), "the value is missing"),
    ],
)
def test_bad_additions_change_nothing(model, rows, message):
    with pytest.raises(avu.InputError, match=message):
        model.learn(rows)
    assert (model.n_rows, len(model.receipts)) == (300, 1)


def test_a_refit_accepts_changes_only_when_asked(model):
    model.forget(TABLE[:1])
    today = pd.concat([TABLE[4:], TABLE[:2].assign(customer=["n1", "n2"], plan="gold")])
    today.loc[10, "age"] += 1
    for call in (model.refit, model.certify):
        with pytest.raises(avu.InputError, match="allow_changes=True"):
            call(today)
    receipt = model.refit(today, allow_changes=True)
    assert (receipt.n_added, receipt.n_changed, receipt.n_erased) == (2, 1, 3)
    assert kl(model, fit(today)) < 1e-9
    result = model.certify(today, record=True, reference="audit")
    methods, last = [entry.method for entry in model.receipts], model.receipts[-1]
    assert methods == ["fit", "avu", "retrain", "certify"]
    assert (last.reference, model.verify()) == ("audit", last.hash)
    assert result.kl <= last.certified_kl <= 1.1 * result.kl


@pytest.mark.parametrize("standardize", [True, False])
def test_a_gap_is_the_mean_beside_an_indicator_and_that_mean_forgets(standardize):
    def by_hand(table):
        filled = table.assign(age=table["age"].fillna(table["age"].mean()))
        filled.insert(2, "age=(missing)", table["age"].isna().astype(float))
        return fit(filled, standardize=standardize)

    model = fit(GAPPY, missing="indicator", standardize=standardize)
    assert kl(model, by_hand(GAPPY)) < 1e-9
    oldest = GAPPY.nlargest(10, "age")
    model.forget(oldest)
    assert kl(model, rest := by_hand(GAPPY.drop(oldest.index))) < 1e-5
    row = {"plan": "pro", "spend": 100.0}
    mean = GAPPY.drop(oldest.index)["age"].mean()
    expected = rest.predict(row | {"age": mean, "age=(missing)": 1.0})
    np.testing.assert_allclose(model.predict(row | {"age": None}), expected, atol=1e-3)


@pytest.mark.parametrize("options", [{}, {"standardize": False}, {"formula": "y ~ age * plan"}])
@pytest.mark.usefixtures("unmasked")
def test_a_rare_category_takes_the_errors_of_its_own_rows_with_it(options):
    """Half of its rows go first, which leaves an error that the second request must not magnify."""
    table = TABLE.assign(plan=TABLE["plan"].where(TABLE.index >= 6, "rare"))
    model = fit(table, **options)
    model.forget(table[:3])
    halfway = kl(model, fit(table[3:], **options))
    model.forget(table[3:6])
    assert kl(model, fit(table[6:], **options)) < min(halfway, 1e-3, model.kl_estimate)


@pytest.mark.parametrize("standardize", [True, False])
def test_a_reference_level_goes_as_accurately_as_other_rows(standardize):
    table = TABLE.assign(plan=TABLE["plan"].where(TABLE.index >= 3, "a rare one"))
    model = fit(table, **(options := {"formula": "y ~ age * plan", "standardize": standardize}))
    model.forget(table[:3])
    assert kl(model, fit(table[3:], **options)) < model.kl_estimate < 1e-4


def test_a_category_goes_with_its_last_row_and_is_then_scored_from_the_prior(tmp_path):
    table = TABLE.assign(plan=TABLE["plan"].where(TABLE.index > 0, "rare-one"))
    model = fit(table, standardize=False)
    receipt = model.forget(table[:1])
    assert receipt.lost_levels == {"plan": ("rare-one",)}
    assert receipt.notes[0] == "a category went with its last row"
    assert b"rare-one" not in stored(model, tmp_path / "m.avu")
    batch = table[:3].set_axis(["x", "y", "z"]).assign(age=[30.0, 40.0, np.nan])
    with pytest.warns(avu.AvuWarning) as caught:
        scores = model.predict(batch)
    assert "NaN" in str(caught[0].message) and "'rare-one'" in str(caught[1].message)
    assert scores["probability"].isna().to_dict() == {"x": False, "y": False, "z": True}
    np.testing.assert_allclose(scores.iloc[1:2, 1:], model.predict(batch[1:2]).iloc[:, 1:])
    q, x = model.posterior, np.array([1, 30, 0, 0, 0, batch["spend"].iloc[0]])
    upper = x @ q.mean + 1.959964 * (x @ q.covariance @ x + 1) ** 0.5
    assert scores["upper"].iloc[0] == pytest.approx(1 / (1 + np.exp(-upper)))


@pytest.mark.parametrize("options", [{}, {"learner": "mode"}], ids=str)
def test_a_weight_counts_a_row_so_many_times(options, tmp_path):
    table = TABLE.assign(w=TABLE.index % 4, age=TABLE["age"] / 50, spend=TABLE["spend"] / 170)
    repeated = table.loc[table.index.repeat(table["w"])].drop(columns="w")
    fit(table, weights="w", **options).save(tmp_path / "m.avu")
    model = avu.load(tmp_path / "m.avu")
    assert model.n_rows == 225 and kl(model, fit(repeated, **options)) < 1e-9
    with pytest.raises(avu.InputError, match="edited"):
        model.forget(table[1:2].assign(w=2))
    assert model.forget(table[:8], unknown="skip").n_skipped == 2
    assert kl(model, fit(repeated.loc[8:], **options)) < (1e-2 if options else 1e-4)


def test_the_positive_class_can_be_chosen(model):
    flipped = fit(positive="no")
    np.testing.assert_allclose(flipped.posterior.mean, -model.posterior.mean, atol=1e-6)
    flipped.refit(TABLE[5:], allow_changes=True)
    assert flipped.classes == ["yes", "no"]
    with pytest.raises(avu.InputError, match="must be one of"):
        fit(positive="maybe")


@pytest.mark.parametrize(
    "terms", ["age * plan + np.log(spend)", "C(plan, Treatment('pro')) + I(age ** 2) + age:spend"]
)
def test_a_formula_reads_as_in_statsmodels_and_forgets(terms):
    table, formula = customers(model="poisson"), f"y ~ {terms}"
    model = fit(table, formula=formula, model="poisson", prior_scale=100)
    model.forget(table[:15])
    truth = smf.glm(formula, table[15:], family=sm.families.Poisson()).fit()
    q = model.posterior
    assert q.names == list(truth.params.index)
    np.testing.assert_allclose((q.mean - truth.params) / truth.bse, 0, atol=0.1)
    np.testing.assert_allclose(q.covariance.diagonal() ** 0.5, truth.bse, rtol=0.01)
    np.testing.assert_allclose(model.predict(table[:5])["mean"], truth.predict(table[:5]), 0.02)


def test_a_formula_forgets_its_fill_values_and_its_reference_level():
    table = GAPPY.assign(plan=GAPPY["plan"].where(GAPPY.index > 2, "a-first"))
    options = {"formula": "y ~ age * spend + plan", "missing": "indicator"}
    model, leaving = fit(table, **options), table[3:].nlargest(10, "age")
    model.forget(leaving)
    assert kl(model, fit(rest := table.drop(leaving.index), **options)) < 1e-4
    receipt = model.forget(table[:3])
    assert kl(model, fit(rest[3:], **options)) < min(0.01, receipt.kl_estimate)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ center(age)", "learns from the rows"),
        ("y ~ I(age - age.mean())", "learns from the rows"),
        ("y ~ bs(age, df=4)", "came from the rows"),
        ("y ~ center(age)", "learns from the rows"),
        ("y ~ I(open('x'))", "not arithmetic"),
        ("y ~ np.log(age - 45)", r"row \d+.*is nan"),
        ("y ~ I(age * 1e40):I(spend * 1e40)", "term .* is not a number below"),
        ("y ~ age - 1", "has an intercept"),
        ("y ~ height", "no column 'height'"),
        ("age + plan", "needs one ~"),
        ("y ~ age +", "cannot read"),
        ("y ~ C(plan, Treatment('gold'))", "names no level"),
    ],
)
def test_a_bad_formula_names_its_cause(formula, message):
    with pytest.raises(avu.InputError, match=message):
        fit(formula=formula)


@pytest.mark.parametrize("estimator", [Classifier(), Regressor()], ids=str)
def test_the_estimators_pass_scikit_learns_checks(estimator):
    results = check_estimator(estimator, on_fail=None, on_skip=None)
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"] == []


def test_coefficients_are_shaped_and_sized_as_in_scikit_learn():
    x = TABLE[["age", "spend"]]
    cases = [
        (Classifier, LogisticRegression(C=1e6), TABLE["y"]),
        (Regressor, Ridge(0), TABLE["y"] > "o"),
    ]
    for kind, peer, y in cases:
        own, peer = kind(prior_scale=100).fit(x, y), peer.fit(x, y)
        np.testing.assert_allclose(own.coef_, peer.coef_, rtol=0.1, strict=True)
        np.testing.assert_allclose(own.intercept_, peer.intercept_, rtol=0.1, strict=True)


def test_a_target_without_noise_is_fitted_by_ridge():
    x = np.random.default_rng(0).normal(size=(200, 30))
    with pytest.warns(avu.AvuWarning, match="fitted 'ridge'"):
        assert Regressor().fit(x, x.sum(1)).score(x, x.sum(1)) > 0.999


def test_an_estimator_forgets_behind_a_pipeline():
    x, y = TABLE[["age", "spend"]], TABLE["y"]
    scaler, estimator = (pipeline := make_pipeline(StandardScaler(), Classifier()).fit(x, y))
    before = pipeline.predict_proba(x)
    estimator.forget(scaler.transform(x[:20]), y[:20])
    truth = Classifier().fit(x[20:], y[20:]).predict_proba(x)
    assert abs(pipeline.predict_proba(x) - truth).max() < abs(before - truth).max() / 20


def test_the_command_line_runs_a_service(cli, tmp_path, monkeypatch):
    def run(*arguments):
        status, out, err = cli(*arguments, "--json")
        assert status == 0, err
        return json.loads(out)

    monkeypatch.chdir(tmp_path)
    table = GAPPY.assign(w=2)
    table[:290].to_parquet("data.parquet")
    table[290:].to_csv("new.csv", index=False)
    table[5:].to_csv("today.csv", index=False)
    Path("ids.txt").write_text("\ufeffc00001\r\n\r\nnobody\r\n", encoding="utf-8")
    options = "--id", "customer", "--missing", "indicator", "--weights", "w", "--positive", "no"
    run("fit", "data.parquet", "--formula", "y ~ age + plan", *options, "--out", "m.avu")
    erase = "forget", "m.avu", "--ids", "ids.txt", "--source", "data.parquet"
    status, _, err = cli(*erase)
    assert status == 2 and "'nobody'" in err and "--unknown skip" in err
    receipt = run(*erase, "--unknown", "skip", "--reference", "ticket 1")
    assert (receipt["n_erased"], receipt["skipped"]) == (1, ["nobody"])
    assert run("contains", "m.avu", "c00001", "c00002") == {"c00001": False, "c00002": True}
    assert "Added 10 rows" in cli("learn", "m.avu", "new.csv")[1]
    assert run("refit", "m.avu", "--retained", "today.csv", "--allow-changes")["n_erased"] == 4
    head = run("certify", "m.avu", "--retained", "today.csv", "--record")["hash"]
    assert run("verify", "m.avu", "--head", head)["entries"] == 5
    assert "ticket 1" in cli("log", "m.avu")[1]


@pytest.mark.parametrize(("more", "limit"), [([], 1e-3), (["educdec"], 0.05)], ids=str)
def test_a_year_of_service_ends_at_a_fresh_fit(more, limit, tmp_path):
    """The RAND Health Insurance Experiment, whose people have up to five rows each.

    A quarter of the rows lack `ghindx`. Only four lack `educdec`, so the posterior of that gap's
    coefficient is far from Gaussian, which the estimate must notice.
    """
    features = ["logc", "idp", "xage", "female", "disea", "ghindx", "site", *more]
    whole = pd.read_csv(Path(sm.datasets.randhie.__file__).parent / "src" / "randhie.csv")
    whole = whole[["zper", "binexp", *features]].astype({"site": str})
    rng, path = np.random.default_rng(0), tmp_path / "m.avu"
    options = {"id": "zper", "missing": "indicator", "categorical": ["site"]}
    people = rng.permutation(whole["zper"].unique())
    table = whole[whole["zper"].isin(people[:4500])]
    assert table["ghindx"].isna().mean() > 0.1
    model = avu.fit(table, "binexp", **options)
    for week, joining in enumerate(np.array_split(people[4500:], 52)):
        model.learn(new := whole[whole["zper"].isin(joining)])
        table = pd.concat([table, new])
        *leaving, corrected = rng.choice(table["zper"].unique(), 11, replace=False)
        receipt = model.forget(ids=[*leaving, corrected, 1], source=table, unknown="skip")
        assert receipt.n_skipped == 1
        table = table[~table["zper"].isin(leaving)].copy()
        table.loc[own := table["zper"] == corrected, "xage"] += 1
        model.learn(table[own])
        if week == 20:
            table.iloc[0, table.columns.get_loc("disea")] += 1
            assert model.refit(table, allow_changes=True).n_changed == 1
        if week % 4 == 0:
            model.save(path)
            model = avu.load(path)
    distance = kl(model, avu.fit(table, "binexp", **options))
    assert distance < min(limit, model.kl_estimate)
    assert (model.n_rows, model.verify()) == (len(table), model.receipts[-1].hash)
