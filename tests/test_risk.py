import numpy as np
import pytest
from scipy import special

from avu.certificates.certificate import Retraining
from avu.certificates.pac_bayes import (
    RiskBounds,
    betting_bound,
    gibbs_error,
    kl_inverse,
    maurer_bound,
    mean_bound,
)
from avu.core.gaussian import Gaussian
from avu.core.rows import Rows, Scaling
from avu.learners.variational import Variational
from avu.models.coding import scaling_of
from avu.models.glm import Logistic
from avu.models.linear import Linear
from avu.models.softmax import Softmax
from tests.problems import erasure, simulate
from tests.test_certificates import within_confidence

pytestmark = pytest.mark.usefixtures("float64")


def bounds_for(retraining, selected=0):
    return RiskBounds(retraining, Scaling.identity(4), False, 1.0, selected, 0.95)


def test_published_and_closed_form_values():
    assert maurer_bound(0.0, 0.0, 100, 0.05) == pytest.approx(0.0582, abs=5e-5)
    assert kl_inverse(0.0, 0.3) == pytest.approx(1 - np.exp(-0.3), abs=1e-12)
    p = kl_inverse(0.2, 0.05)
    assert special.rel_entr([0.2, 0.8], [p, 1 - p]).sum() == pytest.approx(0.05, abs=1e-12)
    assert kl_inverse(0.2, np.inf) == kl_inverse(np.nan, 0.1) == 1


def test_for_errors_the_best_stake_gives_the_inverse_kl():
    """Catoni's bound at its best constant is the inverse KL (Germain and others 2009)."""
    stakes = np.linspace(0.01, 0.99, 2000)
    best = min(betting_bound(s, -0.2 * np.log1p(-s), 0.05) for s in stakes)
    assert best == pytest.approx(kl_inverse(0.2, 0.05), abs=1e-6)
    assert betting_bound(0.5, np.nan, 0.1) == 1


def test_a_bound_on_a_mean_holds_for_rare_large_values_and_is_tight_for_steady_ones():
    rng = np.random.default_rng(0)
    samples = np.where(rng.random((1000, 100)) < 0.02, 1.0, -0.5)
    assert within_confidence(sum(mean_bound(row, 0.05) < -0.47 for row in samples), 1000)
    assert 0.3 < mean_bound(np.full(1000, 0.3), 0.05) < 0.305


@pytest.mark.parametrize("model", [Logistic(), Softmax(3)], ids=lambda model: model.name)
def test_gibbs_error_matches_sampling(model):
    rng, rows, q = np.random.default_rng(0), simulate(model), erasure(model).statistic.posterior
    logits = (
        np.asarray(q.draws(rng.normal(size=(3000, q.mean.size)))).reshape(3000, -1, 4) @ rows.x.T
    )
    sampled = (
        (logits[:, 0] > 0 if model.target == "binary" else logits.argmax(1)) != rows.y
    ).mean()
    assert sampled - 0.002 < gibbs_error(model, q, rows, 0.05, rng)[0] < sampled + 0.025


def test_the_risk_bounds_are_valid_over_fresh_samples():
    """The population is finite, so each classifier's risk is known exactly."""
    model, rng, prior = Logistic(), np.random.default_rng(0), Gaussian.isotropic(4, 1.0)
    population = simulate(model, 2000)
    population = Rows.of(
        population.x * [1, 5, 0.2, 1], population.x[:, 3] + 0.3 * rng.normal(size=2000) > 0
    )
    slack = []
    for trial in range(1000):
        raw, test = (population.take(rng.integers(2000, size=64)) for _ in range(2))
        scaling = scaling_of(model, raw)
        rows = scaling.apply(raw)
        fit = Variational().fit(model, prior, rows)
        q = [
            fit.posterior,
            Variational(max_passes=2).fit(model, prior, rows).posterior,
            Gaussian(fit.posterior.mean + rng.normal(size=4), fit.posterior.precision),
        ][trial % 3]
        bounds = RiskBounds(
            Retraining(model, Variational(), prior, rows, fit), scaling, True, 1.0, 0, 0.95, trial
        )
        risk = gibbs_error(model, q, scaling.apply(population), 0.05, rng)[0]
        found = (
            bounds.data_free("m", q),
            bounds.learnt("m", q)[0],
            bounds.holdout("m", q, scaling.apply(test)),
        )
        slack.append([bound.value - risk for bound in found])
    assert all(within_confidence(failures, 1000) for failures in (np.array(slack) < 0).sum(0))
    data_free, learnt, holdout = np.median(slack, axis=0)
    assert holdout < learnt < data_free < 0.5


def test_rows_chosen_by_their_values_count_as_errors():
    case = erasure(Logistic())
    q, chosen = case.retraining.fit.posterior, bounds_for(case.retraining, selected=20)
    fair = bounds_for(case.retraining).data_free("m", q).terms
    worst = chosen.data_free("m", q).terms
    assert (worst["rows"], worst["error"]) == (200, pytest.approx((180 * fair["error"] + 20) / 200))
    assert all(
        "by their values" in bound.withheld and bound.value is None
        for bound in chosen.learnt("m", q)
    )


def test_an_unbounded_loss_gets_no_number():
    case = erasure(Linear())
    assert (
        "not bounded"
        in bounds_for(case.retraining).data_free("m", case.statistic.posterior).withheld
    )
