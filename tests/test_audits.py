import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from avu.certificates.certificate import Retraining
from avu.core.gaussian import Gaussian
from avu.core.rows import Rows
from avu.learners.variational import Variational
from avu.models.glm import Logistic
from avu.models.prediction import predictive_kl
from avu.reports.audits import (
    Laboratory,
    OverEager,
    _auc,
    best_attack,
    membership_audit,
    poison_audit,
)
from avu.unlearners.amortized import shipped_weights
from avu.unlearners.expansion import Request
from avu.unlearners.state import Statistic
from avu.unlearners.unlearner import Newton, Unchanged
from tests.problems import MODELS, erasure

pytestmark = pytest.mark.usefixtures("float64")


def laboratory(prior_scale):
    rng, model, prior = np.random.default_rng(0), Logistic(), Gaussian.isotropic(12, prior_scale)
    x = np.column_stack([np.ones(300), rng.normal(size=(300, 11))])
    rows = Rows.of(x, 3 * x[:, 1] + rng.logistic(size=300) > 0).padded()
    full = Retraining(model, Variational(), prior, rows, Variational().fit(model, prior, rows))
    methods = {
        "avu": (shipped_weights("logistic", "cubic").unlearner, "cubic"),
        "over_eager": (OverEager(), "gaussian"),
    }
    return Laboratory(full, Statistic(), lambda erased: Request(erased.padded(), prior), methods)


def verdicts(audit):
    return {name: result["verdict"] for name, result in audit["methods"].items()}


def test_both_audits_catch_too_little_and_too_much_forgetting():
    expected = {"none": "caught", "over_eager": "caught", "avu": "passed", "retrain": "passed"}
    # By design a 99% interval errs now and then, so the audit gets three tries.
    for seed in range(3):
        membership = membership_audit(laboratory(1.0), 80, 32, np.random.default_rng(seed))
        if membership["has_power"]:
            break
    poison = poison_audit(laboratory(1.0), np.random.default_rng(0))
    assert verdicts(membership) == verdicts(poison) == expected
    aucs = {name: result["erased"]["auc"] for name, result in membership["methods"].items()}
    assert aucs["over_eager"] < 0.5 < aucs["none"]
    assert poison["methods"]["over_eager"]["residual"] < 0


def test_an_audit_that_cannot_see_reports_no_power():
    """Under so tight a prior, no row moves the posterior."""
    audit = membership_audit(laboratory(1e-4), 16, 8, np.random.default_rng(0))
    assert not audit["has_power"] and set(verdicts(audit).values()) == {"no power"}


def test_auc_matches_scikit_learn_with_ties():
    rng = np.random.default_rng(0)
    members, scores = rng.random((20, 6)) < 0.4, rng.integers(5, size=(20, 6))
    assert _auc(members, scores) == pytest.approx(roc_auc_score(members.ravel(), scores.ravel()))


@pytest.mark.parametrize("model", MODELS[:4], ids=lambda model: model.name)
def test_neither_predictions_nor_the_best_attack_exceed_what_the_kl_allows(model):
    case = erasure(model)
    refit = case.retraining.fit.posterior
    for q in (case.run(method).posterior for method in (Unchanged(), Newton())):
        assert (
            0 < predictive_kl(model, q, refit, case.full.rows.take(slice(200))).max() <= case.kl(q)
        )
        attack = best_attack(q, refit, np.random.default_rng(0))
        assert 0.5 * attack["limit"] < attack["advantage"] < attack["limit"]
