"""The estimate over streams and on a wrong model, and what it keeps of the erased rows."""

import numpy as np
import pandas as pd
import pytest

import avu
from avu.statistics.estimate import AccumulatedError, Movement, Remainder
from tests.problems import customers, textbook_kl, wide_table

pytestmark = pytest.mark.filterwarnings("ignore::avu.AvuWarning")


def streamed(table, erased):
    """The true KL and its estimate after single rows, and the KL of one Newton step."""
    model, refit = (avu.fit(part, "y", "customer") for part in (table, table.drop(erased.index)))
    newton = model.copy()
    newton.forget(erased, "newton")
    for i in range(len(erased)):
        model.forget(erased[i : i + 1], tolerance=np.inf)
    kl, baseline = (textbook_kl(one.posterior, refit.posterior) for one in (model, newton))
    return kl, model.kl_estimate, baseline


def test_unrelated_rows_do_not_add_up_as_if_they_were_aligned():
    tables = [customers(500, seed) for seed in range(5)]
    kls, estimates, _ = np.transpose([streamed(table, table[:100]) for table in tables])
    assert (estimates > kls / 2).all() and np.median(estimates) < 0.05


def test_a_stream_that_drains_a_region_beats_newton_within_its_estimate():
    tables = [customers(500, seed) for seed in range(5)]
    results = [streamed(t, t.nlargest(75, "age").sort_index()) for t in tables]
    kls, estimates, newton = np.transpose(results)
    assert (estimates > kls / 2).all() and np.median(newton / kls) > 10


def walk(steps):
    """The accumulated error after equal requests, along these whitened steps of a row's length."""
    size, accumulated = steps.shape[1], AccumulatedError.of_fit(0.0)
    remainder = Remainder(shift=0.01, from_shift=0.001)
    for step in steps * (size / 1000) ** 0.5 / np.linalg.norm(steps, axis=1, keepdims=True):
        movement = Movement.of(step, np.ones(1), 0.0, 1000.0, 1000.0)
        accumulated = accumulated.after(1e-5, remainder, movement)
    return accumulated


def test_the_heading_tells_aligned_steps_from_unrelated_ones():
    unrelated = walk(np.random.default_rng(0).normal(size=(200, 12)))
    assert 200 * 1e-5 < unrelated.kl**0.5 < 5 * 200 * 1e-5
    # Each step pays for the shift of all those before it.
    assert walk(np.ones((200, 12))).kl ** 0.5 > 1e-5 * 200 * 199 / 2


def test_an_earlier_error_counts_for_more_where_precision_is_lost():
    before, still = AccumulatedError.of_fit(1e-8), np.zeros(5)
    kls = [
        before.after(0.0, Remainder(), Movement.of(still, np.array([loss]), 0.0, 99.0, 99.0)).kl
        for loss in (1.0, 1000.0)
    ]
    assert kls[0] == pytest.approx(before.kl) and kls[1] > 1000**2 * 1e-8


@pytest.mark.parametrize("statistic", ["cubic", "gaussian"])
def test_the_estimate_covers_large_overdispersed_counts_fitted_as_poisson(statistic):
    ratios = []
    for seed in range(12):
        x, z, noise = np.random.default_rng(seed).normal(size=(3, 200))
        table = pd.DataFrame({"x": x, "z": z, "y": np.exp(9 + x + 2.5 * noise).round()})
        model = avu.fit(table, "y", model="poisson", statistic=statistic)
        refit = avu.fit(table[20:], "y", model="poisson", statistic="gaussian")
        estimate = model.forget(table[:20], tolerance=np.inf).kl_estimate
        ratios.append(estimate / textbook_kl(model.posterior, refit.posterior))
    assert np.sort(ratios)[2] > 1 and min(ratios) > 0.1
    assert np.median(ratios) < 300 or statistic == "gaussian"


def test_a_request_past_the_networks_range_is_covered_too():
    table = customers()
    model = avu.fit(table, "y", "customer")
    receipt = model.forget(table[:120])
    assert receipt.method == "cubic" and not any("calibrated" in note for note in receipt.notes)
    assert model.certify(table[120:]).kl < receipt.kl_estimate < 1


@pytest.mark.parametrize("family", ["linear", "poisson", "logistic"])
def test_a_newton_step_in_a_wide_model_is_within_its_estimate(family):
    """The errors of its many coefficients add up in the scale or the intercept."""
    rng = np.random.default_rng(0)
    shop, x = rng.integers(130, size=2600), rng.normal(size=2600)
    t = 0.5 * x + 0.5 * rng.normal(size=130)[shop]
    y = {
        "linear": t + rng.normal(size=2600),
        "poisson": rng.poisson(np.exp(t + 1)),
        "logistic": 1 * (t + rng.logistic(size=2600) > 3),
    }[family]
    table = pd.DataFrame({"id": range(2600), "x": x, "shop": shop, "y": y})
    model = avu.fit(table, "y", "id", family, categorical=["shop"], statistic="gaussian")
    estimate, kl = model.forget(table[:200], "newton").kl_estimate, model.certify(table[200:]).kl
    assert kl < estimate < 30 * kl


def test_errors_spread_over_many_directions_do_not_count_as_if_they_lay_in_one():
    table = wide_table(2500, 120)
    model = avu.fit(table, "y", "id", statistic="cubic")
    estimate = model.forget(table[:250], "cubic").kl_estimate
    assert estimate / 150 < model.certify(table[250:]).kl < estimate < 0.3


def test_a_category_that_is_drained_within_a_large_request_to_a_wide_model_is_covered():
    table = wide_table(2500, 120)
    table["plan"] = np.where(table.index < 60, "rare", "usual")
    erased = pd.concat([table[:60].sort_values("y")[:40], table[60:260]])
    model = avu.fit(table, "y", "id", statistic="cubic")
    estimate = model.forget(erased, "cubic").kl_estimate
    assert 1e-3 < model.certify(table.drop(erased.index)).kl < estimate
