"""The public interface: forgetting must match a fit to what is left."""

import logging

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import special

import avu
from avu.core.archive import SHIPPED
from avu.core.compilation import double_precision
from avu.core.gaussian import Gaussian
from avu.core.rows import Rows, request_size
from avu.learners.variational import Variational
from avu.models.linear import Linear
from avu.unlearners.amortized import shipped_weights
from tests.problems import customers, textbook_kl

pytestmark = pytest.mark.filterwarnings("ignore::avu.AvuWarning")
TABLE = customers()


def fit(table=TABLE, **options):
    return avu.fit(table, **{"target": "y", "id": "customer", **options})


def forget_and_compare(table, erased, method="avu", **options):
    """The model after the request, and its KL to a fit on the rest. The estimate is no bound, and
    is a little too low on a few requests in a hundred.
    """
    model, refit = fit(table, **options), fit(table.drop(erased.index), **options)
    receipt = model.forget(erased, method, np.inf)
    assert (model.posterior.names, model.n_rows) == (refit.posterior.names, refit.n_rows)
    kl = textbook_kl(model.posterior, refit.posterior)
    assert kl <= 2 * receipt.kl_estimate
    return model, kl


@pytest.mark.parametrize("model", ["logistic", "softmax", "poisson", "linear"])
def test_the_shipped_network_beats_the_closed_forms(model):
    table = customers(model=model)
    for standardize in (True, False):
        kls = {
            method: np.median(
                [
                    forget_and_compare(
                        table, table[i : i + 30], method, model=model, standardize=standardize
                    )[1]
                    for i in (0, 30, 60)
                ]
            )
            for method in ("avu", "cubic", "newton")
        }
        assert 3 * kls["avu"] < kls["cubic"] < kls["newton"] / 5


def test_the_gaussian_statistic_has_its_own_network():
    kls = [
        forget_and_compare(TABLE, TABLE[:30], method, statistic="gaussian")[1]
        for method in ("avu", "newton", "influence", "none")
    ]
    assert kls == sorted(kls)
    with pytest.raises(avu.InputError, match="needs third derivatives"):
        fit(statistic="gaussian").forget(TABLE[:1], "cubic")


def test_a_trained_network_can_be_the_method():
    model, network = fit(), shipped_weights("logistic", "cubic")
    assert np.array_equal(model.preview(TABLE[:2], network).mean, model.preview(TABLE[:2]).mean)
    with pytest.raises(avu.InputError, match="not as both"):
        model.forget(TABLE[:30], network, unlearner=SHIPPED / "logistic-cubic.npz")
    with pytest.raises(avu.InputError, match="trained with model=poisson"):
        model.forget(TABLE[:30], shipped_weights("poisson", "cubic"))
    assert model.forget(TABLE[:30], network).method == "avu"


def test_the_posterior_is_in_raw_units():
    """Against a fit to the raw columns, under the prior that standardising implies."""
    table = customers(model="linear")
    x = pd.get_dummies(table[["age", "plan", "spend"]]).iloc[:, [0, 2, 3, 4, 1]].to_numpy(float)
    y = table["y"].to_numpy()
    numeric = np.array([True, False, False, False, True])
    scales = np.where(numeric, x.std(0), 1.0)
    to_raw = np.diag([y.std() * 10 / 2, *(y.std() / scales), 1.0])
    to_raw[0, 1:6] = -x.mean(0) * numeric * y.std() / scales
    prior = Gaussian(
        np.r_[y.mean(), np.zeros(5), np.log(y.std())], np.linalg.inv(4 * to_raw @ to_raw.T)
    )
    with double_precision():
        expected = jax.device_get(
            Variational().fit(Linear(), prior, Rows.of(np.c_[np.ones(300), x], y)).posterior
        )
    posterior = fit(table, model="linear", prior_scale=2).posterior
    assert posterior.names == [
        "intercept",
        "age",
        "plan=basic",
        "plan=plus",
        "plan=pro",
        "spend",
        "log_sigma",
    ]
    assert posterior.mean.dtype == posterior.covariance.dtype == np.float64
    assert textbook_kl(posterior, expected) < 1e-9
    assert fit(customers(model="softmax"), model="softmax").posterior.names[5:7] == [
        "a:spend",
        "b:intercept",
    ]


def test_a_category_goes_with_its_last_row(tmp_path):
    table = TABLE.assign(plan=TABLE["plan"].replace("plus", "pro").mask(TABLE.index < 2, "founder"))
    for standardize in (True, False):
        model, kl = forget_and_compare(table, table[:2], standardize=standardize)
        assert kl < 1e-3
        model.save(tmp_path / "m.avu", overwrite=True)
        assert b"founder" not in (tmp_path / "m.avu").read_bytes()
    assert avu.load(tmp_path / "m.avu").forget(table[2:4]).n_erased == 2
    with pytest.raises(avu.InputError, match="not in the model"):
        model.forget(table[:1])


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize(
    "change",
    [
        pytest.param({"y": TABLE["age"] > 45}, id="separable"),
        pytest.param({"spend": TABLE["age"]}, id="duplicate column"),
        pytest.param({"spend": 0.1}, id="constant column"),
        pytest.param({"spend": TABLE["spend"] * 1e6, "age": TABLE["age"] * 1e-6}, id="scales"),
        pytest.param({"age": TABLE["age"].mask(TABLE.index == 0, 45 + 50 * 12)}, id="outlier"),
        pytest.param(
            {"age": TABLE["age"].mask(TABLE.index == 0, 45 - 50 * 12)}, id="opposite outlier"
        ),
        pytest.param({"spend": 0.3 + (TABLE.index == 0)}, id="only support"),
    ],
)
def test_awkward_tables_stay_within_their_estimate(change, standardize):
    table = TABLE.assign(**change)
    model, kl = forget_and_compare(table, table[:5], standardize=standardize)
    is_hard = table["age"][0] > 600  # only that outlier goes against its label
    assert any("refit" in note for note in model.receipts[-1].notes) == is_hard
    assert kl < (0.1 if is_hard else 1e-3)


def test_more_columns_than_rows_stores_no_third_derivatives_and_falls_back():
    table = TABLE[:5]
    model, _ = forget_and_compare(table, table[:1])
    assert (model.statistic, model.receipts[-1].method) == ("gaussian", "newton")


def test_a_linear_model_with_more_columns_than_rows_stays_within_its_estimate():
    values = np.random.default_rng(0).normal(size=(20, 41))
    table = pd.DataFrame(values).add_prefix("x").rename(columns={"x40": "y"})
    model, kl = forget_and_compare(table, table[:2], model="linear", id=None)
    assert model.receipts[-1].method == "exact" and kl < 1e-10


def test_a_request_outside_the_range_falls_back_and_says_so():
    with pytest.warns(avu.AvuWarning, match="fell back to cubic"):
        model, _ = forget_and_compare(TABLE, TABLE[:240])
    assert model.receipts[-1].method == "cubic" and "at most 30%" in model.receipts[-1].notes[0]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (TABLE[:3], r"row 0 .*'c00000'.* not in the model"),
        (
            TABLE[5:7].assign(customer=["c00005", "stranger"]),
            r"row 1 .*'stranger'.* not in the model",
        ),
        (TABLE[5:6].assign(age=TABLE["age"][5] + 1e-7), "not in the model"),
        (TABLE[5:6].assign(age=np.nan), "'age'.*missing.*not in the model"),
        (TABLE.iloc[[5, 5]], "repeats it"),
        (TABLE[5:6].drop(columns="spend"), "no column 'spend'.*whole rows"),
        (TABLE[1:], "no rows"),
        (TABLE[1:][TABLE["y"][1:] == "yes"], "no row of the class 'yes'"),
    ],
)
def test_a_bad_request_is_refused_whole(rows, message):
    model = fit()
    model.forget(TABLE[:1])
    before = model.verify()
    with pytest.raises(avu.InputError, match=message):
        model.forget(rows)
    assert model.verify() == before and model.n_rows == 299


def test_ids_are_text_and_may_own_several_rows():
    ids = ["007", "7", "NA", str(2**53), str(2**53 + 1), "pair", "pair"]
    table = pd.concat([TABLE.iloc[[0] * 7].assign(customer=ids), TABLE[7:]], ignore_index=True)
    model = fit(table)
    for i in range(5):
        model.forget(table[i : i + 1])
        with pytest.raises(avu.InputError, match="not in the model"):
            model.forget(table[i : i + 1])
    assert "1 other rows with the same IDs" in model.forget(table[5:6]).notes[0]
    assert model.forget(table[6:7]).notes == ()


def test_a_fit_without_ids_warns():
    with pytest.warns(avu.AvuWarning, match="twin"):
        model = avu.fit(TABLE.drop(columns="customer"), "y")
    assert model.forget(TABLE[:2]).n_erased == 2


def test_a_row_is_recognised_whichever_way_it_was_read(tmp_path):
    table = TABLE.assign(age=TABLE["age"] / 7)
    table.to_csv(tmp_path / "t.csv", index=False)
    model = fit(tmp_path / "t.csv")
    model.forget(pd.read_csv(tmp_path / "t.csv")[:30].iloc[:, ::-1])
    model.forget(pl.from_pandas(table[30:60]))
    assert model.certify(table[60:]).kl < 1e-3


def test_past_the_tolerance_it_refits_or_changes_nothing():
    model = fit()
    with pytest.raises(avu.ToleranceError, match="retained="):
        model.forget(TABLE[:30], tolerance=1e-12)
    with pytest.raises(avu.InputError, match="exactly the 270 rows"):
        model.forget(TABLE[:30], tolerance=1e-12, retained=TABLE[:270])
    assert model.forget(TABLE[:30], dry_run=True).n_rows == 270 and len(model.receipts) == 1
    receipt = model.forget(TABLE[:30], tolerance=1e-12, retained=TABLE[30:])
    assert (receipt.method, receipt.n_erased) == ("retrain", 30) and receipt.kl_estimate < 1e-9
    assert textbook_kl(model.posterior, fit(TABLE[30:]).posterior) < 1e-12
    assert model.forget(TABLE[30:40], tolerance=1.0, retained=TABLE[40:]).method == "avu"
    assert model.kl_estimate > model.refit(TABLE[40:]).kl_estimate


def test_a_whole_softmax_class_can_go_in_a_refit():
    table = customers(model="softmax")
    model, gone = fit(table, model="softmax"), table["y"] == "b"
    with pytest.raises(avu.InputError, match="class 'b'.*retained"):
        model.forget(table[gone])
    model.forget(table[gone], retained=table[~gone])
    assert {name[0] for name in model.posterior.names} == {"a", "c"}
    assert model.forget(table[~gone][:1], "retrain", retained=table[~gone][1:]).n_erased == 1


def test_one_row_at_a_time_with_a_restart_stays_close_and_compiles_once(tmp_path, caplog):
    model = fit()
    model.forget(TABLE[:1])
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        for i in range(1, 30):
            model.forget(TABLE[i : i + 1])
            if i == 15:
                model.save(tmp_path / "m.avu")
                model = avu.load(tmp_path / "m.avu")
    assert not [record for record in caplog.records if "ompil" in record.getMessage()]
    kl = model.certify(TABLE[30:]).kl
    estimates = [receipt.kl_estimate for receipt in model.receipts]
    assert kl < forget_and_compare(TABLE, TABLE[:30], "newton")[1] / 100
    assert estimates[::10] == sorted(estimates[::10]) and kl < estimates[-1]


def test_certify_is_the_kl_to_a_fit_on_exactly_the_remaining_rows():
    model, kl = forget_and_compare(TABLE, TABLE[:30], "newton")
    assert model.certify(TABLE[30:][::-1]).kl == pytest.approx(kl, rel=1e-6)
    for wrong in (TABLE, TABLE[31:]):
        with pytest.raises(avu.InputError):
            model.certify(wrong)


def test_a_preview_gives_each_row_its_own_request_and_changes_nothing():
    model = fit(standardize=False)
    before, preview = model.verify(), model.preview(TABLE[:130])
    assert model.verify() == before and preview.covariance.shape == (130, 6, 6)
    for row in (0, 129):
        q = avu.Posterior(preview.names, preview.mean[row], preview.covariance[row])
        assert textbook_kl(q, fit(TABLE.drop(row), standardize=False).posterior) < 1e-7
        assert preview.influence[row] == pytest.approx(textbook_kl(model.posterior, q), rel=1e-4)
    assert model.preview(TABLE[:0]).mean.shape == (0, 6)
    with pytest.raises(avu.InputError, match="not in the model"):
        model.preview(TABLE[:1].assign(age=0))


def test_a_preview_that_spares_the_network_is_as_close_to_a_refit():
    table = customers(6000)
    model = avu.fit(table, "y", "customer", standardize=False)
    quick, cubic = (model.preview(table[:64], method) for method in ("avu", "cubic"))
    spared = np.flatnonzero((quick.mean == cubic.mean).all(1))
    assert len(spared) > 32
    row = spared[quick.influence[spared].argmax()]
    truth = avu.fit(table.drop(row), "y", "customer", standardize=False).posterior
    gap = quick.mean[row] - truth.mean
    assert gap @ np.linalg.solve(truth.covariance, gap) / 2 < 2e-10


def test_requests_of_mixed_sizes_share_a_few_shapes():
    assert {request_size(n) for n in range(1, 100_000)} == {4, 32, 256, 2048, 16384, 131072}


def test_a_copy_is_independent():
    model = fit()
    model.copy().forget(TABLE[:5])
    assert model.n_rows == 300 and model.forget(TABLE[:5]).n_rows == 295


@pytest.mark.parametrize("name", ["logistic", "softmax", "poisson", "linear"])
def test_predictions_match_averages_over_samples(name):
    table = customers(model=name).assign(exposure=0.3)
    model = fit(
        table,
        model=name,
        features=["age", "plan", "spend"],
        offset="exposure" if name == "poisson" else None,
    )
    row, rng = table.iloc[0], np.random.default_rng(0)
    x = np.array(
        [1, row["age"], *(row["plan"] == plan for plan in ("basic", "plus", "pro")), row["spend"]]
    )
    draws = np.array([model.sample(seed) for seed in range(3000)])
    means, column = {
        "logistic": lambda: (special.expit(draws @ x), "probability"),
        "softmax": lambda: (special.softmax(draws.reshape(-1, 3, 6) @ x, 1)[:, 2], "c:probability"),
        "poisson": lambda: (np.exp(draws @ x + 0.3), "mean"),
        "linear": lambda: (draws[:, :-1] @ x, "mean"),
    }[name]()
    result = model.predict(table[:2].drop(columns="y"), level=0.9).iloc[0]
    prefix = "c:" * (name == "softmax")
    assert result["customer"] == "c00000"
    assert result[column] == pytest.approx(means.mean(), abs=0.08 * means.std())
    assert list(result[[f"{prefix}lower", f"{prefix}upper"]]) == pytest.approx(
        np.quantile(means, [0.05, 0.95]), abs=0.25 * means.std()
    )
    if column == "mean":
        outcomes = (
            rng.poisson(means) if name == "poisson" else rng.normal(means, np.exp(draws[:, -1]))
        )
        slack = 1 if name == "poisson" else 0.2 * outcomes.std()
        assert list(result[["outcome_lower", "outcome_upper"]]) == pytest.approx(
            np.quantile(outcomes, [0.05, 0.95]), abs=slack
        )
    assert len(model.predict(table[:0])) == 0


@pytest.mark.parametrize(
    "options",
    [
        {"model": "tobit"},
        {"prior_scale": 0},
        {"prior_scale": float("nan")},
        {"target": "z"},
        {"features": ["y"]},
        {"features": "age"},
        {"offset": "age", "model": "softmax"},
        {"table": [1]},
        {"table": TABLE[:0]},
        {"unlearner": "nowhere"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_bad_arguments_raise_an_avu_error(options):
    with pytest.raises(avu.InputError):
        fit(**options)
