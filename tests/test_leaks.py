"""An erased row cannot be read back from a model, its file or its log."""

import json

import numpy as np
import pytest
from scipy import stats

import avu
from avu.core.noise import Secret, gaussian_mechanism
from avu.research.evaluation.reconstruction import N_GUESSES, is_caught
from benchmarks.hard_requests.models import SUBJECTS
from benchmarks.reconstruction import attacked
from tests.problems import customers, textbook_kl, wide_table

pytestmark = pytest.mark.filterwarnings("ignore::avu.AvuWarning")
MODE = {"learner": "mode", "noise": 0.1}


@pytest.mark.parametrize(
    ("name", "kind"),
    [("logistic", "rare"), ("mode, logistic", "random"), ("mode, ridge", "random")],
)
def test_the_audit_catches_an_unmasked_update_and_neither_a_masked_one_nor_a_refit(name, kind):
    found = {
        mechanism: result for _, mechanism, result in attacked(SUBJECTS[name], kind, [1], 0, 0)
    }
    verdicts = {mechanism: is_caught(result, N_GUESSES) for mechanism, result in found.items()}
    assert verdicts == {"masked": False, "unmasked": True, "retrain": False}
    assert found["unmasked"]["picked"]["residue"] > 0.95


def stored(model, path):
    """The header's text, and every number in the file, the header's included."""
    model.save(path, overwrite=True)
    with np.load(path) as file:
        arrays = {name: file[name] for name in file if name != "rows"}
    text, numbers = arrays.pop("__header__").tobytes().decode(), []
    json.loads(text, parse_float=lambda n: numbers.append(float(n)), parse_int=numbers.append)
    return text, np.hstack([np.array(numbers, float), *map(np.ravel, arrays.values())]), arrays


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"model": "linear"},
        {"missing": "indicator"},
        {"formula": "y ~ age + spend + plan"},
        MODE,
        {**MODE, "model": "ridge"},
    ],
    ids=str,
)
def test_planted_values_names_and_ids_are_nowhere_in_the_file(options, seed, tmp_path):
    rng, numeric = np.random.default_rng(seed), options.get("model") in ("linear", "ridge")
    table = customers(seed=seed, model="linear" if numeric else "logistic")
    table = table.assign(age=table["age"] / 10, spend=table["spend"] / 100)
    values, name, id = rng.uniform(8, 9, 2), f"Aardvark{rng.integers(1e9)}", f"p{rng.integers(1e9)}"
    table.loc[0, ["age", "spend", "plan", "customer"]] = [*values, name, id]
    target = None if "formula" in options else "y"
    model = avu.fit(table, target, "customer", **options)
    assert name in stored(model, tmp_path / "m.avu")[0]
    model.forget(table[:1], tolerance=np.inf)
    text, numbers, arrays = stored(model, tmp_path / "m.avu")
    assert name not in text and id not in text
    assert not np.isclose(np.abs(numbers)[:, None], [*values, *values**2], 1e-7, 0).any()
    # A vector that is the row times a number has the row's ratio between two of its entries.
    for array in arrays.values():
        vectors = np.atleast_2d(array).reshape(-1, np.atleast_1d(array).shape[-1])
        with np.errstate(all="ignore"):
            ratios = vectors[:, :, None] / vectors[:, None]
        assert not np.isclose(ratios, values[0] / values[1], 1e-9, 0).any()
    assert (
        model.posterior.names == avu.fit(table[1:], target, "customer", **options).posterior.names
    )


@pytest.mark.parametrize("options", [{}, MODE], ids=str)
def test_two_equal_requests_share_no_figure_that_could_confirm_a_guess(options, tmp_path):
    table, headers = wide_table(300, 5), []
    fitted = avu.fit(table, "y", "id", **options)
    for model in (fitted.copy(), fitted.copy()):
        receipt, logged = model.forget(table[:1]), model.receipts[-1]
        for full, coarse in (
            (getattr(one, key) for one in (receipt, logged)) for key in ("kl_estimate", "kl_bound")
        ):
            assert full <= coarse <= 2 * full and coarse == float(f"{coarse:.0e}")
        text, _, arrays = stored(model, tmp_path / "m.avu")
        header = json.loads(text)
        arrays.pop("magnitudes", None)  # these sums are exactly those of the remaining rows
        figures = [*header["accumulated"].values(), *(header.get("proof") or {}).values()]
        headers.append(np.hstack([*figures, *map(np.ravel, arrays.values())]))
    assert (headers[0] != headers[1]).all()
    assert model.certify(table[1:]).kl < receipt.kl_estimate < 1e-3


@pytest.mark.parametrize("options", [{}, MODE], ids=str)
def test_the_sums_by_magnitude_are_exactly_those_of_the_remaining_rows(options, tmp_path):
    table = wide_table(300, 5).assign(plan=["gone", *"ab" * 149, "new"])
    first, refit = (avu.fit(rows, "y", "id", **options) for rows in (table[:-1], table[3:]))
    first.save(tmp_path / "first.avu")
    model = avu.load(tmp_path / "first.avu")
    model.learn(table[-1:], tolerance=np.inf)
    model.forget(table[:3], tolerance=np.inf)
    found, wanted = (stored(own, tmp_path / "m.avu")[2]["magnitudes"] for own in (model, refit))
    assert found.any() and found.tobytes() == wanted.tobytes()


@pytest.mark.parametrize("options", [{}, {"learner": "mode"}], ids=str)
def test_ordinary_rows_do_not_hide_an_outlier_that_leaves_with_them(options):
    table = customers(2000)
    table.loc[0, "age"] = 999
    model = avu.fit(table, "y", "customer", **options)
    assert not model.copy().forget(table[1:61], tolerance=np.inf).notes
    with pytest.warns(avu.AvuWarning, match="cannot bear enough noise"):
        model.copy().forget(table[:60], tolerance=np.inf)
    assert model.forget(table[:60], tolerance=np.inf, retained=table[60:]).method == "retrain"


def test_a_model_without_a_column_of_numbers_is_stored_with_no_sums_by_magnitude(tmp_path):
    table = customers(300)[["customer", "plan", "y"]]
    avu.fit(table, "y", "customer").save(tmp_path / "m.avu")
    model = avu.load(tmp_path / "m.avu")
    model.forget(table[:20])
    assert stored(model, tmp_path / "m.avu")[2]["magnitudes"].size == 0
    assert avu.load(tmp_path / "m.avu").certify(table[20:]).kl < model.kl_estimate


def test_the_noise_is_topped_up_and_does_not_add_up_over_a_stream():
    table = wide_table(900, 10)
    model, refit = (avu.fit(rows, "y", "id") for rows in (table, table[90:]))
    newton, levels = model.copy(), set()
    newton.forget(table[:90], "newton")
    for row in range(90):
        model.forget(table[row : row + 1])
        levels.add(tuple(model._ledger.snapshot.state.accumulated.levels))
    own, baseline = (textbook_kl(one.posterior, refit.posterior) for one in (model, newton))
    assert len(levels) < 15 and own < min(model.kl_estimate, baseline / 3)


def test_a_release_is_the_same_until_the_point_changes_and_a_sample_is_fresh(tmp_path):
    table = wide_table(300, 5)
    model = avu.fit(table, "y", "id", **MODE)
    first = model.release()
    model.certify(table, record=True)
    model.save(tmp_path / "m.avu")
    np.testing.assert_array_equal(avu.load(tmp_path / "m.avu").release(), first)
    assert (avu.fit(table, "y", "id", **MODE).release() != first).any()
    assert (model.sample() != model.sample()).all()
    np.testing.assert_array_equal(model.release(3), model.release(3))
    model.forget(table[:1])
    assert np.abs(model.release() - first).max() > 0.02


@pytest.mark.parametrize("value", [0.0, 1e-9, -3.7])
def test_a_release_is_gaussian_on_a_grid_that_every_value_reaches(value):
    noisy = gaussian_mechanism(np.full(20_000, value), 0.05, Secret(b"key"))
    assert stats.kstest(noisy, "norm", (value, 0.05)).pvalue > 1e-6
    steps = noisy * 2**21
    assert (steps == steps.round()).all() and len(np.unique(steps % 64)) == 64


def test_a_stored_models_draws_take_a_secret_seed_unless_one_is_given():
    table = customers()
    means = [
        avu.fit(table, "y", "customer", draws=200, seed=seed).posterior.mean
        for seed in (None, None, 0, 0)
    ]
    assert (means[0] != means[1]).all() and (means[2] == means[3]).all()


def test_reweighted_draws_keep_no_record_of_the_erased_rows_likelihood():
    table = customers()
    model = avu.fit(table, "y", "customer", draws=4000, seed=0)
    model.forget(table[:2], "importance")
    draws, counts = np.unique(
        np.concatenate(model._ledger.snapshot.state.draws), axis=0, return_counts=True
    )
    explained = np.linalg.lstsq(draws - draws.mean(0), counts - counts.mean())[0] @ draws.T
    assert len(counts) > 200 and explained.var() < 0.03 * counts.var()
