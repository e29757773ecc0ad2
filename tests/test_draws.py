"""Posteriors held as draws, against quadrature on a grid."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp

import avu
from avu.core.averages import log_of_mean
from avu.learners.nuts import sample_posterior
from avu.models.glm import Logistic
from avu.models.model import log_joints
from avu.unlearners.flow.network import shipped_flow, stretched
from avu.unlearners.gaussian import Cubic
from tests.problems import erasure, simulate

pytestmark = pytest.mark.filterwarnings("ignore::avu.AvuWarning")
AXIS = np.linspace(-8, 14, 331)
POINTS = np.stack(np.meshgrid(AXIS, AXIS, indexing="ij"), -1).reshape(-1, 2)


def table():
    """Nearly separable, so that the posterior is skewed."""
    rng = np.random.default_rng(3)
    x = rng.normal(size=40)
    return pd.DataFrame({"id": range(40), "x": x, "y": (3 * x + rng.logistic(size=40) > 0) * 1})


def log_joint(rows):
    logits = (POINTS[:, :1] + POINTS[:, 1:] * rows.x.to_numpy()) * (2 * rows.y.to_numpy() - 1)
    return -np.logaddexp(0, -logits).sum(1) - (POINTS**2).sum(1) / 18


def slope_moments(slopes, weights=None):
    mean = np.average(slopes, weights=weights)
    sd = np.sqrt(np.average((slopes - mean) ** 2, weights=weights))
    return mean, sd, np.average(((slopes - mean) / sd) ** 3, weights=weights)


def assert_matches(model, rows):
    """Each limit is five standard errors at 8,000 draws, beyond the map's own bias."""
    mean, sd, skew = slope_moments(POINTS[:, 1], np.exp(log_joint(rows) - log_joint(rows).max()))
    found = slope_moments(model.to_arviz().posterior["x"].to_numpy().ravel())
    assert skew > 0.35
    assert np.all(np.abs(np.subtract(found, (mean, sd, skew))) < [0.08 * sd, 0.09 * sd, 0.33])


def fit(**options):
    return avu.fit(
        table(), "y", "id", prior_scale=3, standardize=False, intercept_scale=3, seed=0, **options
    )


@pytest.fixture(scope="module")
def sampled():
    return fit(learner="nuts", draws=8000)


def test_moved_draws_keep_the_shape_of_the_exact_posterior(sampled):
    assert_matches(sampled, table())
    model = sampled.copy()
    for start in (0, 4):
        assert model.forget(table()[start : start + 4], "cubic").method == "cubic"
    assert_matches(model, table()[8:])
    with pytest.raises(AssertionError):
        assert_matches(sampled, table()[8:])
    first = model.certify(table()[8:]).certificates[0]
    assert (first.kind, first.value < 0.01, first.terms["noise_floor"] > 0) == (
        "estimate",
        True,
        True,
    )


def test_the_optimal_rule_on_draws_with_its_diagnostics(sampled, tmp_path):
    model = sampled.copy()
    found = model.forget(table()[:4], "importance").diagnostics
    truth = logsumexp(log_joint(table())) - logsumexp(log_joint(table()[4:]))
    assert found["log_predictive"] == pytest.approx(truth, abs=0.05)
    assert found["pareto_k"] < 0.7
    assert 100 < found["effective_draws"] < 8000
    assert_matches(model, table()[4:])
    model.save(tmp_path / "m.avu")
    assert b"log_predictive" not in (tmp_path / "m.avu").read_bytes()


def test_unreliable_weights_change_nothing(sampled):
    model = sampled.copy()
    with pytest.raises(avu.ToleranceError, match="Pareto k"):
        model.forget(table()[:34], "importance")
    np.testing.assert_array_equal(model.posterior.mean, sampled.posterior.mean)


def test_draws_go_out_to_arviz_and_come_back_in_any_form(sampled, tmp_path, cli):
    sampled.save(tmp_path / "m.avu")
    status, output, _ = cli("export", tmp_path / "m.avu", "--out", tmp_path / "d.nc", "--json")
    assert (status, json.loads(output)["draw"]) == (0, 2000)
    data = sampled.to_arviz()
    flat = {name: values.to_numpy().ravel() for name, values in data.posterior.items()}
    np.savez(tmp_path / "d.npz", **flat)
    for draws in (
        data,
        flat,
        tmp_path / "d.nc",
        tmp_path / "d.npz",
        np.column_stack(list(flat.values())),
    ):
        np.testing.assert_allclose(fit(draws=draws).posterior.mean, sampled.posterior.mean)
    assert np.isclose(sampled.sample(1)[1], flat["x"], 1e-9, 0).any()
    for draws, message in [
        ({**flat, "x": flat["x"] + 2}, "not from this model's posterior"),
        ({"x": flat["x"]}, "no variable 'intercept'"),
        ({**flat, "x": flat["x"][:-1]}, "shape"),
        ({**flat, "x": np.r_[np.nan, flat["x"][1:]]}, "NaN"),
        ({name: values[:50] for name, values in flat.items()}, "at least 200"),
        (tmp_path / "m.avu", "no variable"),
        (Path(__file__), "not a readable"),
    ]:
        with pytest.raises(avu.InputError, match=message):
            fit(draws=draws)


def test_draws_follow_a_change_of_scale_and_a_level_that_goes():
    rows = table().assign(x=lambda t: 50 + 9 * t.x, plan=["rare"] * 2 + ["a", "b"] * 19)
    model = avu.fit(rows, "y", "id", learner="nuts")
    model.forget(rows[:4], "cubic")
    refit = avu.fit(rows[4:], "y", "id", learner="nuts").posterior
    assert model.posterior.names == refit.names
    assert (
        np.abs((model.posterior.mean - refit.mean) / np.sqrt(refit.covariance.diagonal())).max()
        < 0.1
    )


@pytest.mark.usefixtures("float64")
def test_bending_beats_the_affine_map_against_the_exact_posterior():
    case = erasure(Logistic(), simulate(Logistic(), n=60), range(10))
    model, _, prior, rows, fit = case.full
    draws = np.concatenate(sample_posterior(model, prior, rows, fit.posterior, 1000, 0).draws)
    new = Cubic().unlearn(model, case.statistic, case.request)[0]

    def kl(moved, log_det):
        after = log_joints(model, prior, case.retraining.rows, moved)
        log_weights = np.asarray(after + log_det - log_joints(model, prior, rows, draws))
        return log_of_mean(log_weights) - log_weights.mean()

    bent = kl(*shipped_flow().moved(case.statistic, new, draws))
    assert 0 < bent < 0.8 * kl(*stretched(fit.posterior, new.posterior, draws))
