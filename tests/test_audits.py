import numpy as np
import pytest
from scipy.stats import norm
from sklearn.metrics import roc_auc_score

from avu.certificates.certificate import Retraining
from avu.core.gaussian import Gaussian
from avu.core.rows import Rows
from avu.learners.variational import Variational
from avu.models.glm import Logistic
from avu.models.prediction import predictive_kl
from avu.research.evaluation.audits import (
    AuditSetup,
    OverEager,
    _auc,
    best_attack,
    membership_audit,
    poison_audit,
)
from avu.research.evaluation.reconstruction import reconstruction_audit
from avu.statistics.state import Statistic
from avu.unlearners.amortized import shipped_weights
from avu.unlearners.gaussian import Newton, Unchanged
from avu.unlearners.unlearner import Request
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
    return AuditSetup(full, Statistic(), lambda erased: Request(erased.padded(), prior), methods)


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


class Leaky:
    """A model with a weight for each row. Its method leaves two rows as they were, and pushes
    two as far the other way.
    """

    model, n_rows = Logistic(), 400
    rows = Rows.of(np.eye(400), np.arange(400) % 2)

    def __init__(self):
        self.erased, self.order = [], []

    def centre(self, rows):
        return 3 * rows.weight * (2 * rows.y - 1)

    def releases(self, rows, erased, rng):
        self.erased.append(erased)
        noise, retrained = rng.normal(size=400), self.centre(rows.without(erased))
        self.order += [row for row in erased if row not in self.order]
        left = np.zeros(400)
        left[self.order[:4]] = [1, 1, -1, -1]
        leaky = retrained + left * (self.centre(rows) - retrained)
        return {
            "none": self.centre(rows) + noise,
            "leaky": leaky + noise,
            "retrain": retrained + noise,
        }


def test_the_informed_attack_finds_leaks_that_cancel_on_average():
    attack = membership_audit(Leaky(), 128, 8, np.random.default_rng(0), "uniform")["methods"]
    leaky, exposed = attack["leaky"], attack["leaky"]["most_exposed"]
    assert leaky["erased"]["auc"] == pytest.approx(0.5, abs=0.06)
    assert leaky["informed"]["auc_interval"][0] > 0.6
    assert sorted(leaky["shifts"]) == pytest.approx([-3] * 2 + [0] * 8 + [3] * 2, abs=0.9)
    assert min(leaky["stayed"], leaky["overshot"]) >= 2
    # Two unit normals that are 3 apart.
    assert exposed["auc"] == pytest.approx(norm.cdf(3 / np.sqrt(2)), abs=0.04)
    assert exposed["tpr_interval"][0] < exposed["tpr_at_1_percent_fpr"] > 0.3
    assert attack["retrain"]["informed"]["auc"] == pytest.approx(0.5, abs=0.1)


def test_the_audit_of_a_class_erases_all_of_it():
    leaky = Leaky()
    membership_audit(leaky, 8, 8, np.random.default_rng(0), "class")
    assert {(len(rows), len(set(rows % 2))) for rows in leaky.erased} == {(200 - 6, 1)}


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


def test_the_reconstruction_audit_catches_an_update_without_its_noise():
    audit = reconstruction_audit(laboratory(1.0), np.random.default_rng(0))
    assert verdicts(audit) == {"avu": "passed", "unmasked": "caught", "retrain": "passed"}
    assert list(audit["methods"]["avu"]["by_size"]) == ["1", "3", "10", "30"]
