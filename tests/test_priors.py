"""The default prior, which scales numbers but not indicators, and is wide on the intercept."""

import numpy as np
import pandas as pd
import pytest

import avu
from avu import functional as F
from tests.problems import customers, textbook_kl

pytestmark = [
    pytest.mark.usefixtures("float64"),
    pytest.mark.filterwarnings("ignore::avu.AvuWarning"),
]


def by_hand(x, y, intercept_scale):
    """The posterior in raw units, under a prior that is written out for the raw columns."""
    x = np.column_stack([np.ones(len(x)), x.to_numpy(float)])
    numeric = ~np.isin(x, (0, 1)).all(0)
    standardising = np.diag(np.where(numeric, x.std(0), 1.0))
    standardising[0] = np.where(numeric, x.mean(0), np.eye(len(numeric))[0]) / intercept_scale
    prior = F.Gaussian(np.zeros(len(numeric)), standardising.T @ standardising)
    return F.learn(F.model("logistic", len(numeric)), x, y.to_numpy(), prior=prior)[0]


@pytest.mark.parametrize("intercept_scale", [None, 0.5])
def test_the_prior_is_the_one_that_the_manual_states(intercept_scale):
    table = customers()
    model = avu.fit(table, "y", "customer", intercept_scale=intercept_scale)
    x = pd.concat([table["age"], pd.get_dummies(table["plan"]), table["spend"]], axis=1)
    expected = by_hand(x, table["y"] == "yes", intercept_scale or 10)
    assert textbook_kl(model.posterior, expected) < 1e-12


def test_a_column_becomes_an_indicator_when_its_last_other_value_goes():
    table = customers().assign(member=lambda t: (t.index % 9 == 1) * 1.0)
    table.loc[0, "member"] = 2.0
    model, refit = (avu.fit(rows, "y", "customer") for rows in (table, table[1:]))
    estimate = model.forget(table[:1]).kl_estimate
    assert textbook_kl(model.posterior, refit.posterior) < min(estimate, 1e-2)
    model.refit(table[1:])
    assert textbook_kl(model.posterior, refit.posterior) < 1e-12


def test_large_amounts_are_not_shrunk_towards_one():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=60), "y": rng.gamma(0.7, 250_000 / 0.7, 60)})
    predicted = avu.fit(table, "y", model="gamma").predict(table)["mean"]
    assert predicted.mean() == pytest.approx(table["y"].mean(), rel=0.1)


@pytest.mark.parametrize("scale", [0, -1, np.inf, np.nan, "wide"])
def test_an_unusable_intercept_scale_is_refused(scale):
    with pytest.raises(avu.InputError, match="intercept_scale must be"):
        avu.fit(customers(), "y", "customer", intercept_scale=scale)
