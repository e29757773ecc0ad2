"""Tables with a typo, on which natural-gradient descent stalls or circles."""

import functools

import numpy as np
import pandas as pd
import pytest

import avu
from avu.core.gaussian import Gaussian
from avu.learners.roots import nearest_root
from avu.learners.variational import FreeEnergy

pytestmark = pytest.mark.filterwarnings("ignore::avu.AvuWarning")


def table_with_a_typo(seed, column, n_classes=3):
    rng = np.random.default_rng(seed)
    age, income = rng.normal(45, 12, 400).round(), rng.lognormal(3.8, 0.4, 400).round(1)
    table = pd.DataFrame({"age": age, "income": income, "score": rng.normal(size=400)})
    logits = (table - [45, 48, 0]) / [12, 20, 1] @ rng.normal(size=(3, n_classes))
    table["y"] = (logits.to_numpy() + rng.gumbel(size=logits.shape)).argmax(1)
    table.loc[0, column] = 9999 if column == "age" else 1000 * table.loc[0, column]
    return table.reset_index(names="id")


def test_the_root_of_a_quadratic_loss_is_its_exact_posterior():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20, 3))
    precision, mean = x.T @ x, rng.normal(size=3)

    def energy_at(q):
        gradient, covariance = precision @ (q.mean - mean), np.linalg.inv(q.precision)
        return FreeEnergy(0.0, gradient, precision - q.precision, covariance)

    found = nearest_root(energy_at, Gaussian(mean + 0.3, 12 * np.eye(3)), 1e-20).q
    np.testing.assert_allclose(found.mean, mean, atol=1e-9)
    np.testing.assert_allclose(found.precision, precision, atol=1e-8)


@pytest.mark.parametrize("seed, column", [(0, "income"), (3, "income"), (1, "age"), (5, "age")])
def test_a_softmax_fits_a_table_with_a_typo(seed, column):
    table = table_with_a_typo(seed, column)
    model = avu.fit(table, target="y", id="id", model="softmax")
    assert model.certify(table).kl < 1e-8


def test_the_remedy_for_a_refused_request_works():
    table = table_with_a_typo(3, "age")
    model = avu.fit(table, target="y", id="id", model="softmax")
    rows, rest = table[10:40], table.drop(range(10, 40))
    with pytest.raises(avu.ToleranceError, match="gross outlier in 'age'"):
        model.forget(rows, tolerance=0)
    model.forget(rows, retained=rest, tolerance=0)
    assert model.certify(rest).kl < 1e-8


@pytest.mark.parametrize(
    "options",
    [{"target": "y"}, {"target": "y", "learner": "mode"}, {"formula": "y ~ kind + score * age"}],
)
def test_a_refusal_names_only_a_column_with_an_outlier(options):
    table = table_with_a_typo(0, "age", 2)
    table.insert(0, "kind", np.resize(list("abc"), len(table)))
    fit = functools.partial(avu.fit, id="id", **options)
    with pytest.raises(avu.ToleranceError, match="gross outlier in 'age', which"):
        fit(table).forget(table[10:40], tolerance=0)
    with pytest.raises(avu.ToleranceError) as clean:
        fit(table[1:]).forget(table[10:40], tolerance=0)
    assert "outlier" not in str(clean.value)


@pytest.mark.usefixtures("unmasked")
def test_the_estimate_allows_once_for_a_refit_that_finds_another_solution():
    table = table_with_a_typo(0, "income")
    dirty, clean = (avu.fit(t, target="y", id="id", model="softmax") for t in (table, table[1:]))
    row = table[10:11].assign(id=-1)
    estimates = []
    for _ in range(2):
        dirty.learn(row, tolerance=np.inf)
        estimates.append(dirty.forget(row, tolerance=np.inf).kl_estimate)
    assert min(estimates) >= 0.3 and max(estimates) < 0.6
    assert dirty.certify(table).kl < estimates[-1]
    assert clean.forget(table[10:11]).kl_estimate < 1e-3
