"""The estimate over streams and on a wrong model, and what it keeps of the erased rows."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import avu
from avu.core.gaussian import Gaussian
from avu.unlearners.estimate import Drift
from avu.unlearners.state import State
from tests.problems import customers, textbook_kl

pytestmark = pytest.mark.filterwarnings("ignore::avu.AvuWarning")


def streamed(table, erased):
    """The true KL and its estimate after single rows, and the KL of one Newton step."""
    model, refit = (avu.fit(part, "y", "customer") for part in (table, table.drop(erased.index)))
    newton = model.copy()
    newton.forget(erased, "newton")
    for i in range(len(erased)):
        model.forget(erased[i : i + 1])
    kl, baseline = (textbook_kl(one.posterior, refit.posterior) for one in (model, newton))
    return kl, model.kl_estimate, baseline


def test_unrelated_rows_do_not_add_up_as_if_they_were_aligned():
    tables = [customers(500, seed) for seed in range(5)]
    kls, estimates, _ = np.transpose([streamed(table, table[:100]) for table in tables])
    assert (estimates > kls / 2).all() and np.median(estimates / kls) < 100


def test_a_stream_that_drains_a_region_beats_newton_within_its_estimate():
    tables = [customers(500, seed) for seed in range(5)]
    results = [streamed(t, t.nlargest(75, "age").sort_index()) for t in tables]
    kls, estimates, newton = np.transpose(results)
    assert (estimates > kls / 2).all() and np.median(newton / kls) > 10


def walk(steps, seed=0):
    """The drift after equal errors, along these whitened steps of a typical row's length."""
    size = steps.shape[1]
    prior = Gaussian.isotropic(size, 1.0)
    mean = np.random.default_rng(seed).normal(size=size)
    state = State(np.array(1000.0), prior, np.eye(size), mean, None, 1.0)
    drift = Drift.of_fit(state.posterior, 0.0)
    for step in steps * (size / 1000) ** 0.5 / np.linalg.norm(steps, axis=1, keepdims=True):
        moved = replace(state, mean=state.mean + step)
        drift, state = drift.after(1e-8, state, moved), moved
    return drift


def test_the_heading_tells_aligned_steps_from_unrelated_ones():
    unrelated = np.random.default_rng(0).normal(size=(200, 12))
    assert 1 < walk(unrelated).kl / (200**2 * 1e-8) < 4
    assert walk(np.ones((200, 12))).kl == pytest.approx((200 + 0.2 * 200**2) ** 2 * 1e-8, rel=0.1)


def test_a_request_moves_the_heading_by_no_more_than_its_noise():
    """So the two differ by at most half a nat: the KL between unit normals that are 1 apart."""
    step = np.ones((1, 3))
    starts = np.array([walk(step[:0], seed).heading for seed in range(400)])
    assert stats.kstest(starts.ravel(), "norm").pvalue > 1e-4
    assert np.abs(np.corrcoef(starts.T) - np.eye(8)).max() < 0.25
    table = customers()
    model = avu.fit(table, "y", "customer")
    before = model._ledger.state.statistic.drift.heading
    model.forget(table.nlargest(60, "age"))
    moved = model._ledger.state.statistic.drift.heading - before
    assert np.linalg.norm(moved) == pytest.approx(1)


@pytest.mark.parametrize("statistic", ["cubic", "gaussian"])
def test_the_estimate_covers_large_overdispersed_counts_fitted_as_poisson(statistic):
    ratios = []
    for seed in range(12):
        x, z, noise = np.random.default_rng(seed).normal(size=(3, 200))
        table = pd.DataFrame({"x": x, "z": z, "y": np.exp(9 + x + 2.5 * noise).round()})
        model = avu.fit(table, "y", model="poisson", statistic=statistic)
        refit = avu.fit(table[20:], "y", model="poisson", statistic="gaussian")
        estimate = model.forget(table[:20]).kl_estimate
        ratios.append(estimate / textbook_kl(model.posterior, refit.posterior))
    assert np.sort(ratios)[2] > 1 and min(ratios) > 0.1
    assert np.median(ratios) < 300 or statistic == "gaussian"


def test_a_receipt_says_where_the_estimate_is_not_calibrated():
    table = customers()
    model = avu.fit(table, "y", "customer")
    assert model.forget(table[:30], dry_run=True).notes == ()
    assert "not calibrated for a request outside" in model.forget(table[:120], "cubic").notes[0]
