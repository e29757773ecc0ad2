"""A NumPyro model's codes and sizes: what they mean, and that they show nothing of erased rows."""

import json
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

import avu
from avu.store.reindexing import reindexed
from tests.fixtures.programs import functions
from tests.fixtures.programs.functions import by_level, by_maximum, by_median, effects
from tests.problems import textbook_kl
from tests.programs import marginal

pytestmark = pytest.mark.filterwarnings("ignore::avu.AvuWarning")
TABLE = functions.table()
LETTERS = TABLE.assign(g=TABLE.g.map("abcdefghijkl".__getitem__))


def fit(table, function, **options):
    return avu.fit(table, "y", "id", function, statistic="gaussian", **options)


def released(function):
    return avu.load(Path(functions.__file__).with_name(f"{function.__name__}.avu"), function)


def layout(model, tmp_path):
    """All that the file says of the columns and the parameters."""
    model.save(path := tmp_path / "m.avu", overwrite=True)
    with np.load(path) as archive:
        header = json.loads(archive["__header__"].tobytes())
    assert avu.load(path).posterior.names == model.posterior.names
    return {key: header.get(key) for key in ("schema", "sums", "tallies", "program")}


def assert_exact(model, table, groups, x=None):
    """`groups` has the value of g at each place of mu."""
    x = np.log(table.age) if x is None else x
    design = np.column_stack([x, table.g.to_numpy(object)[:, None] == np.array(groups, object)])
    covariance = np.linalg.inv(np.eye(1 + len(groups)) / 25 + design.T @ design)
    np.testing.assert_allclose(model.posterior.mean, covariance @ design.T @ table.y, atol=1e-5)
    np.testing.assert_allclose(model.posterior.covariance, covariance, atol=1e-5)


def test_the_file_does_not_show_where_an_erased_group_stood(tmp_path):
    rest, found = LETTERS[LETTERS.g != "d"], []
    for name in ("Q", "d", "z"):
        table = LETTERS.assign(g=LETTERS.g.replace("d", name))
        model = fit(table, by_level)
        model.forget(table[table.g == name], "newton")
        assert_exact(model, rest, [*"abcefghijkl", None])
        found.append(layout(model, tmp_path))
    assert found[0] == found[1] == found[2]
    assert found[0]["program"]["ranges"] == []
    model.forget(rest[:3], "newton")
    model.refit(rest[3:])
    assert layout(model, tmp_path) == layout(fit(rest[3:], by_level), tmp_path)
    assert_exact(model, rest[3:], [*"abcefghijkl"])


def test_a_level_in_the_matrix_of_features_moves_too():
    def regression(features, y):
        w = numpyro.sample("w", dist.Normal(0, 5).expand([features.shape[1]]))
        numpyro.sample("y", dist.Normal(features @ w, 1), obs=y)

    table = LETTERS[["id", "age", "g", "y"]][TABLE.g < 3]
    model, rest = fit(table, regression), table[table.g != "a"]
    model.forget(table[table.g == "a"], "newton")
    model.forget(rest[:1], "newton")
    assert_exact(model, rest[1:], ["b", "c", None], rest.age[1:])


def test_a_size_shrinks_with_the_greatest_code(tmp_path):
    model, gone = fit(TABLE, by_maximum), TABLE.g.isin([0, 11])
    model.forget(TABLE[gone], "newton")
    assert_exact(model, TABLE[~gone], range(11))
    assert layout(model, tmp_path) == layout(fit(TABLE[~gone], by_maximum), tmp_path)


def test_a_size_shrinks_with_the_least_code():
    def shifted(g, age, y):
        effects(g.max() - g.min() + 1, g - g.min(), np.log(age), y)

    table = TABLE.assign(g=TABLE.g + 5)
    model = fit(table, shifted)
    model.forget(table[table.g == 5], "newton")
    assert_exact(model, table[table.g > 5], range(6, 17))


def test_a_count_of_codes_survives_a_gap_and_a_refit():
    def counted(g, age, y):
        effects(len(np.unique(g)), g, np.log(age), y)

    model, gone = fit(TABLE, counted), TABLE.g.isin([4, 11])
    model.forget(TABLE[gone], "retrain", retained=TABLE[~gone])
    assert_exact(model, TABLE[~gone], range(11))


@pytest.mark.usefixtures("float64")
def test_a_centred_hierarchy_without_its_spare_effect_is_the_smaller_fit():
    def centred(g, y, count):
        tau = numpyro.sample("tau", dist.HalfNormal(5))
        mu = numpyro.sample("mu", dist.Normal(4, tau).expand([count]))
        numpyro.sample("y", dist.Normal(mu[g], 1), obs=y)

    large, small = (fit(TABLE[TABLE.g < 4], partial(centred, count=count)) for count in (5, 4))
    found = reindexed(large._ledger.snapshot, small._ledger.snapshot.preprocessor, np.arange(5))
    plain = textbook_kl(marginal(large.posterior, small.posterior.names), small.posterior)
    assert 100 * textbook_kl(found.posterior, small.posterior) < plain < 2 * found.kl_estimate


def test_a_function_that_tells_its_groups_apart_is_refitted():
    def against_the_first(g, n_g, y):
        mu = numpyro.sample("mu", dist.Normal(0, 5).expand([n_g - 1]))
        numpyro.sample("y", dist.Normal(jnp.append(0.0, mu)[g], 1), obs=y)

    table = LETTERS[TABLE.g < 3]
    model, gone = fit(table, against_the_first), table.g == "a"
    with pytest.raises(avu.ToleranceError, match="'g' goes with its last row.*retained"):
        model.forget(table[gone], "newton")
    assert model.forget(table[gone], "newton", retained=table[~gone]).method == "retrain"
    np.testing.assert_allclose(model.posterior.mean, [table.y[table.g == "c"].sum() / 4.04])


def test_draws_move_with_their_groups():
    table, rng = LETTERS[TABLE.g < 3], np.random.default_rng(0)
    q = fit(table, by_level).posterior
    draws = rng.multivariate_normal(q.mean, q.covariance, (4, 500))
    model = fit(table, by_level, draws={"slope": draws[..., 0], "mu": draws[..., 1:]})
    model.forget(table[table.g == "a"], "newton")
    mu, truth = model.to_arviz().posterior["mu"], fit(table[table.g != "a"], by_level).posterior
    assert list(mu.g) == ["b", "c", "erased 2"]
    gap = float((mu.sel(g="c") - mu.sel(g="b")).mean())
    assert gap == pytest.approx(truth.mean[2] - truth.mean[1], abs=0.1)
    assert float(mu[..., 2].std()) == pytest.approx(5, rel=0.1)


def test_a_class_of_a_text_target_loses_its_name_and_its_place():
    def shares(y):
        logits = numpyro.sample("logits", dist.Normal().expand([3]))
        numpyro.sample("y", dist.Categorical(logits=logits), obs=y)

    table = LETTERS[TABLE.g < 3].assign(y=lambda t: t.g)
    model = fit(table, shares)
    with pytest.raises(avu.ToleranceError, match="'y' goes with its last row"):
        model.forget(table[table.y == "a"], "newton")
    model.forget(table[table.y == "c"], "newton")
    assert model.classes == ["a", "b", " erased 2"]
    model.refit(table[table.y != "c"])
    assert model.classes == ["a", "b"]


def test_a_released_file_loses_its_ranges_and_its_erased_maximum_at_a_request(tmp_path):
    model, rest = released(by_maximum), TABLE[TABLE.g < 11]
    assert layout(model, tmp_path)["program"]["ranges"] == [[1, 0, 11, 12], [2, 18, 37, 20]]
    model.forget(rest[:1], "newton")
    assert layout(model, tmp_path)["program"]["ranges"] == [[1, 0, 10, 11]]
    assert_exact(model, rest[1:], range(11))


def test_integer_groups_are_coded_by_value_and_ordered_ones_as_declared():
    assert_exact(fit(TABLE, by_level, categorical=["g"]), TABLE, range(12))
    order = [*"lkjihgfedcba"]
    declared = LETTERS.assign(g=pd.Categorical(LETTERS.g, order, ordered=True))
    model = fit(declared, by_level)
    model.refit(LETTERS)
    assert_exact(model, LETTERS, order)


def test_a_released_file_keeps_its_text_order_until_it_is_refitted(tmp_path):
    model, rest = released(by_level), TABLE[TABLE.g != 3]
    model.forget(rest[:1], "newton")
    assert_exact(model, rest[1:], [0, 1, 10, 11, 2, *range(4, 10), None])
    assert layout(model, tmp_path)["program"]["ranges"] == []
    assert "have new codes" in model.refit(rest[1:]).notes[0]
    assert_exact(model, rest[1:], [0, 1, 2, *range(4, 12)])


@pytest.mark.parametrize("function", [by_level, by_maximum, by_median])
def test_every_row_of_a_released_file_can_be_erased(function):
    rest = TABLE[TABLE.g != (11 if function is by_maximum else 3)]
    for rows in (rest[rest.id < 24], rest[rest.id >= 24]):
        model = released(function)
        model.forget(rows, "newton")
        assert model.n_rows == len(rest) - len(rows)


def test_a_released_model_of_a_median_says_what_it_keeps():
    model, rest = released(by_median), TABLE[TABLE.g != 3]
    assert "which values 'age' once had" in " ".join(model.forget(rest[:1], "newton").notes)
    with pytest.raises(avu.InputError, match="reads the values of 'age'"):
        model.refit(rest[1:])


@pytest.mark.parametrize(
    "function",
    [
        by_median,
        lambda g, age, y: effects(12, g, age / np.unique(age)[-1], y),
        lambda g, age, y: effects(
            12, g, g - np.asarray(g).mean(), y
        ),  # the stand-in has the same mean
        lambda g, age, y: effects(age.max() + 1, age, age - np.median(age), y),
    ],
)
def test_a_column_may_give_numpy_nothing_but_a_size(function):
    with pytest.raises(avu.InputError, match="may give only the size.* as a constant"):
        fit(TABLE, function)
