"""Outliers that cost nothing at the fit, in models whose slope is not one plain coefficient."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import integrate, special, stats

import avu
from avu.models.numpyro_slopes import outcome_slopes
from avu.statistics.slopes import root_of_tail_loss

pytestmark = pytest.mark.filterwarnings("ignore::avu.AvuWarning")


def odds(x, y):
    c, b = numpyro.sample("c", dist.Normal()), numpyro.sample("b", dist.Normal())
    numpyro.sample("y", dist.Bernoulli(logits=c + b * (x - 1) / 2), obs=y)


def classes(x, y):
    b = numpyro.sample("b", dist.Normal().expand([3]).to_event(1))
    numpyro.sample("y", dist.Categorical(logits=x[:, None] * b), obs=y)


def rates(x, y):
    b = numpyro.sample("b", dist.Normal())
    numpyro.sample("y", dist.Poisson(jnp.exp(b * x)), obs=y)


def table_of(slopes, n=4000, outlier=0.0):
    """The last row has the outlier, and the last class."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=n)
    y = (np.outer(x, slopes) + rng.gumbel(size=(n, len(slopes)))).argmax(1)
    x[-1], y[-1] = outlier, len(slopes) - 1
    return pd.DataFrame({"id": range(n), "x": x, "y": y})


def support_of_the_outlier(table, count):
    last = table.iloc[-1]
    return table[(table["x"] * np.sign(last["x"]) > 1) & (table["y"] == last["y"])][:count]


def refused_then_forced(model, rows):
    with pytest.raises(avu.ToleranceError):
        model.forget(rows)
    model.forget(rows, tolerance=np.inf)
    return model.posterior


@pytest.mark.parametrize("z", [-1.0, 0.5, 3.0])
def test_the_tail_loss_is_that_of_a_logistic_row_with_a_wide_predictor(z):
    def loss(u):
        return np.logaddexp(0, -500 * (z + u)) * stats.norm.pdf(u)

    expected = integrate.quad(loss, -12, 12, points=[-z])[0]
    assert root_of_tail_loss(np.array(z), np.array(500.0), 3) ** 2 == pytest.approx(
        3 * expected, rel=0.01
    )


@pytest.mark.parametrize(
    ("function", "n_classes", "gaps"),
    [
        (odds, 2, lambda at: [at[1] / 2]),
        (classes, 3, lambda at: at[1:] - at[0]),
        (rates, 3, lambda at: [at[0], 2 * at[0]]),
    ],
)
def test_a_programs_slopes_are_its_coefficients(function, n_classes, gaps):
    model = avu.fit(table_of(np.zeros(n_classes), 200), "y", "id", model=function)
    program = model._ledger.preprocessor.program
    at = np.linspace(0.2, 0.9, program.size)
    with jax.enable_x64():
        slopes, gradient = outcome_slopes(program, at, np.r_[1, 0.7], np.r_[0, 1.0], (1, 0.4))
    np.testing.assert_allclose(slopes[1:n_classes], gaps(at), atol=1e-12)
    np.testing.assert_allclose(gradient[:n_classes] @ at, slopes[:n_classes], atol=1e-12)


def test_a_softmax_notices_when_an_outliers_class_loses_its_lead():
    table = table_of([-0.4, 0, 0.25], outlier=2000.0)
    table["x"] *= -1
    rows = support_of_the_outlier(table, 90)
    avu.fit(table[:-1], "y", "id", model="softmax").forget(rows)
    model = avu.fit(table, "y", "id", model="softmax")
    model.copy().forget(table[:5])
    q = refused_then_forced(model, rows)
    logits = -2000 * np.random.default_rng(0).multivariate_normal(q.mean, q.covariance, 10**5)
    assert -special.log_softmax(logits[:, 1::2], axis=1)[:, 2].mean() > 1


def test_a_numpyro_model_notices_when_a_slope_nears_zero():
    table = table_of([0, 0.25], outlier=2000.0)
    model = avu.fit(table, "y", "id", model=odds)
    model.forget(table[:5])
    assert model.kl_estimate < 1e-3
    refused_then_forced(model, rows := support_of_the_outlier(table[5:], 330))
    assert 0.5 < model.certify(table[5:].drop(rows.index)).kl < model.kl_estimate


@pytest.mark.parametrize("groups", ["(1 | g)", "(1 | g) + (1 | h)"])
def test_a_mixed_model_notices_when_a_slope_crosses_zero(groups, tmp_path):
    """A refit never gives the outlier such a logit."""
    table = table_of([0, 0.1], 1600, outlier=2000.0)
    table = table.assign(g=table["id"] // 4, h=table["id"] % 5)
    support = ((table["y"] - 0.5) * table["x"])[:-4].groupby(table["g"]).sum()
    rows, formula = table[table["g"].isin(support.nlargest(28).index)], f"y ~ x + {groups}"
    plain = avu.fit(table[:-1], id="id", formula=formula)
    plain.forget(rows, tolerance=np.inf)
    avu.fit(table, id="id", formula=formula).save(tmp_path / "mixed.avu")
    model = avu.load(tmp_path / "mixed.avu")
    model.copy().forget(table[:4])
    assert 2000 * refused_then_forced(model, rows).mean[1] < -10
    assert model.kl_estimate > 100 * plain.kl_estimate


def test_an_outlier_in_an_exposure_does_not_stop_ordinary_rows_from_leaving():
    def exposed(x, years, y):
        b, shape = numpyro.sample("b", dist.Normal()), numpyro.sample("shape", dist.Gamma(2))
        numpyro.sample("y", dist.Poisson(years * shape * jnp.exp(b * x)), obs=y)

    rng = np.random.default_rng(0)
    table = table_of([0, 0], 500).assign(years=np.r_[rng.uniform(1, 3, 499), 900])
    table["y"] = rng.poisson(table["years"] * np.exp(table["x"] / 3))
    model = avu.fit(table, "y", "id", model=exposed)
    for start in range(0, 50, 10):
        model.forget(table[start : start + 10])
    assert model.certify(table[50:]).kl < model.kl_estimate < 0.01
