"""A slice of the benchmark of hard requests, and what happens past the default tolerance."""

import itertools
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import avu
from avu.core import noise
from benchmarks.hard_requests.measuring import figures, measured, served, simulated_trials
from benchmarks.hard_requests.models import SUBJECTS
from benchmarks.hard_requests.requests import (
    Trial,
    category_just_learnt,
    drain_among_others,
    several_outliers,
)
from tests.problems import customers, textbook_kl, wide_table

pytestmark = pytest.mark.filterwarnings("ignore::avu.AvuWarning")


@pytest.fixture(autouse=True)
def seeded_noise(monkeypatch):
    """The noise that masks a request is secret, and a slice that fails must be repeatable."""
    monkeypatch.setattr(
        noise, "secrets", SimpleNamespace(token_bytes=np.random.default_rng(0).bytes)
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_outlier_leaves_a_balanced_softmax_with_the_weight_that_it_came_with():
    name = "adopted, balanced softmax"
    trials = (own for own in simulated_trials(name, 3, 9) if own[0] == "outlier in a feature")
    results = measured(name, SUBJECTS[name].options, trials).dropna(subset="refused")
    assert len(results) > 5 and (results["kl"] < 3 * results["estimate"]).all()


def largest_committed(results):
    return results.loc[results["refused"].eq(False), "kl"].max()


def test_no_hard_request_is_committed_with_a_wrong_result():
    names = ("logistic", "linear", "mode, logistic", "mode, ridge")
    results = pd.concat(
        measured(name, SUBJECTS[name].options, simulated_trials(name, 1.5, 0)) for name in names
    )
    found = figures(results)
    assert found["requests"] > 200 and found["far too low"] == 0 and largest_committed(results) < 1
    assert found["wrong result"] <= 1  # now and then the noise costs more than a small step mends
    assert found["estimate too low"] < 0.05 and found["estimate / KL"] < 30
    assert found["refused needlessly"] < 0.06
    assert not results[results["model"] == "linear"]["refused"].any()


@pytest.fixture(scope="module")
def coded():
    """A count of 999,999 that stands for "unknown"."""
    table = customers(model="poisson")
    table.loc[0, "y"] = 999_999
    return table, avu.fit(table, "y", "customer", "poisson")


def test_past_the_default_tolerance_a_request_is_refused_and_changes_nothing(coded):
    table, model = coded[0], coded[1].copy()
    for source in (None, table[:100]):
        with pytest.raises(avu.ToleranceError, match=r"nothing was changed.*retained="):
            model.forget(table[:1], source=source)
    assert model.n_rows == len(table) and len(model.receipts) == 1


@pytest.mark.parametrize("remedy", ["retained", "source"])
def test_past_the_default_tolerance_the_remaining_rows_give_a_refit(coded, remedy):
    table, model = coded[0], coded[1].copy()
    given = {"retained": table[1:]} if remedy == "retained" else {"source": table}
    assert model.forget(table[:1], **given).method == "retrain"
    refit = avu.fit(table[1:], "y", "customer", "poisson")
    assert textbook_kl(model.posterior, refit.posterior) < 1e-12


def test_a_named_baseline_or_an_infinite_tolerance_accepts_whatever_comes_out(coded):
    table, model = coded
    assert model.forget(table[:1], "newton", dry_run=True).kl_estimate > 1
    assert model.forget(table[:1], tolerance=np.inf, dry_run=True).kl_estimate > 1
    clean = avu.fit(table[1:], "y", "customer", "poisson")
    with pytest.raises(avu.ToleranceError):
        clean.learn(table[:1])


@pytest.mark.parametrize("column", ["age", "y"])
@pytest.mark.parametrize("value", [19850412, 4155550123])
def test_an_outlier_leaves_a_linear_model_exactly(column, value):
    table = customers(model="linear")
    table.loc[0, column] = value
    model, refit = (avu.fit(rows, "y", "customer", "linear") for rows in (table, table[1:]))
    receipt = model.forget(table[:1])
    assert receipt.method == "exact"
    assert textbook_kl(model.posterior, refit.posterior) < receipt.kl_estimate < 1e-9


def test_a_date_of_birth_in_the_age_column_is_erased_within_its_estimate():
    table = customers()
    table.loc[0, "age"] = 19850412
    model = avu.fit(table, "y", "customer")
    estimate = model.forget(table[:1], tolerance=np.inf).kl_estimate
    assert model.certify(table[1:]).kl < estimate


@pytest.mark.parametrize(("name", "number"), [("logistic", 42), ("no third derivative", 25)])
def test_an_outlier_that_leaves_only_the_fits_own_error_behind_is_refused(name, number):
    """The precision that seems to stay is mostly that error, so the step falls far short."""
    trial = list(itertools.islice(simulated_trials(name, 4, 0), number + 1))[-1][1]
    (result,) = served(trial, SUBJECTS[name].options)
    assert result.refused and result.estimate >= result.kl


def test_a_category_outside_a_sketchs_slices_is_not_drained_into_a_wrong_result():
    trial = list(itertools.islice(simulated_trials("sketch", 4, 0), 60))[-1]
    found = figures(measured("sketch", SUBJECTS["sketch"].options, iter([trial])))
    assert found["requests"] > 10 and found["far too low"] == found["wrong result"] == 0


@pytest.mark.parametrize(
    ("name", "count"), [("mode, logistic", 25), ("logistic", 8), ("no third derivative", 16)]
)
def test_outliers_that_stay_do_not_hide_the_error_of_erasing_one(name, count):
    rng, subject = np.random.default_rng(0), SUBJECTS[name]
    trials = (("", several_outliers(rng, subject)) for _ in range(count))
    found = figures(results := measured(name, subject.options, trials))
    assert found["requests"] > 1.5 * count and found["far too low"] == 0
    assert largest_committed(results) < 1


@pytest.mark.parametrize(
    ("name", "seed"),
    [
        ("probit", [41, 105]),
        ("probit", [41, 90]),
        ("logistic", [47, 172]),
        ("no third derivative", [43, 76]),
        ("student_t", [44, 0]),
    ],
    ids=str,
)
def test_an_outlier_that_held_another_back_does_not_leave_a_model_far_from_a_refit(name, seed):
    subject = SUBJECTS[name]
    trial = several_outliers(np.random.default_rng(seed), subject)
    *committed, last = served(trial, subject.options)
    assert last.refused and last.kl > 1 and all(result.kl < 0.1 for result in committed)


@pytest.mark.parametrize("statistic", ["cubic", "gaussian"])
def test_an_outlier_that_stays_does_not_stop_ordinary_rows_from_leaving(statistic):
    table = customers(2000)
    table.loc[table.index[-1], "age"] = 19840312
    model = avu.fit(table, "y", "customer", statistic=statistic)
    for start in range(0, 50, 5):
        model.forget(table[start : start + 5])
    assert model.certify(table[50:]).kl < model.kl_estimate < 0.1


def with_ages(table, ages, targets):
    """The table with these ages and targets in its last rows."""
    table = table.copy()
    table.loc[table.index[-len(ages) :], ["age", "y"]] = np.c_[ages, targets]
    return table


@pytest.mark.parametrize(
    ("name", "seed", "ages", "targets"),
    [
        ("logistic", 1, [999999] * 4, [1, 0, 0, 0, 0]),
        ("poisson, gaussian", 0, [999999] * 4, [0] * 5),
        ("adopted, scaler and logistic", 3, [999999] * 4, [0] * 5),
    ],
    ids=str,
)
def test_smaller_outliers_leave_beside_a_date_within_the_estimate(name, seed, ages, targets):
    subject = SUBJECTS[name.removesuffix(", gaussian")]
    options = subject.options | ({"statistic": "gaussian"} if "gaussian" in name else {})
    table = subject.table(np.random.default_rng(seed), 30, n_rows=1500)
    table = with_ages(table, [19850312, *ages], targets)
    (result,) = served(Trial(table, [table[-len(ages) :]]), options)
    assert 0.05 < result.kl < result.estimate


def test_an_outlier_behind_a_scaler_does_not_throw_ordinary_requests_off():
    subject = SUBJECTS["adopted, scaler and logistic"]
    for target in (0, 1):
        table = subject.table(np.random.default_rng(0), 30, n_rows=1500)
        table = with_ages(table, [19850312], [target])
        requests = [table[start : start + 20] for start in range(100, 300, 20)]
        results = list(served(Trial(table, requests), subject.options))
        assert len(results) == 10 and results[-1].kl < results[-1].estimate < 0.1


def test_a_coefficient_is_not_moved_unnoticed_to_where_an_outlier_would_stop_it():
    """The outlier costs nothing at the fit, so no derivative there shows it."""
    rng = np.random.default_rng(0)
    age = rng.normal(size=20_000)
    y = 1 * (rng.logistic(size=len(age)) < 0.1 * age)
    table = with_ages(pd.DataFrame({"id": range(len(age)), "age": age, "y": y}), [5000], [1])
    rows = table[(table["age"] > 1) & (table["y"] == 1)][:700]
    (result,) = served(Trial(table, [rows]), {})
    assert result.refused and result.kl > 1


def test_the_first_rows_of_a_category_join_a_model_behind_a_scaler_as_in_a_refit():
    """The scaler leaves such a column almost no penalty, so one Newton step falls far short."""
    name = "adopted, scaler and logistic"
    subject, rng = SUBJECTS[name], np.random.default_rng(0)
    trials = (("", category_just_learnt(rng, subject)) for _ in range(10))
    results = measured(name, subject.options, trials)
    assert results.groupby("trial")["kl"].first().max() < 3e-3
    assert figures(results)["wrong result"] == figures(results)["far too low"] == 0


def test_the_estimate_does_not_trust_the_network_in_a_horseshoes_funnel():
    name = "NumPyro, horseshoe"
    trial = list(itertools.islice(simulated_trials(name, 3, 4), 13))[-1][1]
    (result,) = served(trial, SUBJECTS[name].options)
    assert 0.01 < result.kl < result.estimate


@pytest.mark.parametrize(("name", "count"), [("mode, logistic", 12), ("poisson", 3)])
def test_unrelated_requests_do_not_hide_a_drain(name, count):
    rng, subject = np.random.default_rng(0), SUBJECTS[name]
    trials = (("", drain_among_others(rng, subject)) for _ in range(count))
    found = figures(measured(name, subject.options, trials))
    assert found["requests"] > 30 * count and found["wrong result"] == 0
    assert found["far too low"] <= 1  # the heading's noise is secret, and can delay the finding


def test_a_drain_of_several_rows_at_a_time_is_seen_whatever_the_headings_noise():
    subject = SUBJECTS["ordinal"]
    trial = drain_among_others(np.random.default_rng([78, 41]), subject)
    found = figures(measured("ordinal", subject.options, iter([("", trial)] * 3)))
    assert found["requests"] > 3 * 45 and found["far too low"] == found["wrong result"] == 0


@pytest.mark.parametrize("family", ["logistic", "softmax"])
def test_ordinary_rows_leave_a_wide_model_without_a_third_derivative(family):
    table = wide_table(2500, 130 if family == "logistic" else 70)
    model = avu.fit(table, "y", "id", family, statistic="gaussian")
    estimate = model.forget(table[:80]).kl_estimate
    assert estimate / 40 < model.certify(table[80:]).kl < estimate


def test_a_polish_renews_a_hessian_that_an_outlier_has_spoilt():
    table = customers()
    table.loc[:1, "age"] = 19850412, 19790101
    model = avu.fit(table, "y", "customer", learner="mode")
    for row in range(2):
        model.forget(table[row : row + 1], tolerance=1e-6, retained=table[row + 1 :])
    refit = avu.fit(table[2:], "y", "customer", learner="mode")
    variances = (np.diag(own.posterior.covariance) for own in (model, refit))
    np.testing.assert_allclose(*variances, rtol=0.3)


def test_each_row_of_a_category_that_was_just_learnt_can_be_erased():
    for seed in range(6):
        table = customers(seed=seed)
        table.loc[:1, "plan"] = "new"
        model = avu.fit(table[2:], "y", "customer")
        model.learn(table[:1])
        model.learn(table[1:2])
        for rows in (table[:1], table[1:2], table[:2]):
            erased = model.copy()
            estimate = erased.forget(rows).kl_estimate
            refit = avu.fit(table.drop(rows.index), "y", "customer")
            assert textbook_kl(erased.posterior, refit.posterior) < min(estimate, 0.05)


@pytest.mark.parametrize("seed", range(3))
def test_a_stream_of_one_label_at_the_mode_is_refused_before_it_goes_wrong(seed):
    table = customers(seed=seed)
    model = avu.fit(table, "y", "customer", learner="mode")
    with pytest.raises(avu.ToleranceError):
        for row in table.index[table["y"] == "no"][:-1]:
            model.forget(table.loc[[row]])
    rest = table[[id in model for id in table["customer"]]]
    assert model.certify(rest).kl < 1


@pytest.mark.parametrize("age", [700, 5400, 19850412])
def test_draws_that_an_outlier_had_cut_off_are_not_committed_far_from_a_refit(age):
    table = customers()
    table.loc[0, "age"] = age
    model, refit = (
        avu.fit(table, "y", "customer", learner="nuts"),
        avu.fit(table[1:], "y", "customer"),
    )
    try:
        estimate = model.forget(table[:1]).kl_estimate
    except avu.ToleranceError:
        assert model.n_rows == len(table)
    else:
        assert textbook_kl(model.posterior, refit.posterior) < 0.1 + 3 * estimate
