"""A network that returns a distribution of its own: its training, its report and its limits."""

import json
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from flax import nnx

import avu
from avu import functional as F
from avu.core.gaussian import Gaussian, matched_noise
from avu.core.rows import Rows
from avu.learners.variational import free_energy
from avu.research.experiments.jobs import train_job
from avu.research.experiments.launch import composed
from avu.research.training.objective import sampled_eubo
from tests.conftest import ROOT
from tests.problems import customers
from tests.test_flow import LOGISTIC, table

SMALL = (
    "experiment=smoke",
    "statistic=cubic",
    "tracking.mode=disabled",
    "evaluation.cache_dir=null",
    "requests.count=1",
)


class Closed(avu.UpdateRule):
    """The cubic step, as a Gaussian or as one of several NumPyro distributions."""

    name = "closed"

    def __init__(self, form="pair"):
        self.form = form

    def update(self, erasure):
        mean, precision = erasure.cubic()
        return {
            "pair": lambda: (mean, precision),
            "normal": lambda: dist.MultivariateNormal(mean, precision_matrix=precision),
            "independent": lambda: dist.Normal(mean, precision.diagonal() ** -0.5),
            "short": lambda: dist.Normal(mean[1:], 1.0),
        }[self.form]()


class TooWide(nnx.Module):
    """It starts twice as wide as the posterior. A mixture cannot be reparameterised."""

    def __init__(self, rngs, mixture=False):
        self.mixture, self.log_width = mixture, nnx.Param(jnp.full(2, np.log(2), jnp.float32))

    def __call__(self, erasure):
        q = erasure.cubic()
        roots = jnp.exp(self.log_width[...])[:, None, None] * jnp.linalg.cholesky(q.covariance)
        if not self.mixture:
            return dist.MultivariateNormal(q.mean, scale_tril=roots[0])
        parts = dist.MultivariateNormal(jnp.stack([q.mean] * 2), scale_tril=roots)
        return dist.MixtureSameFamily(dist.Categorical(jnp.ones(2) / 2), parts)


def train(folder, *more):
    train_job(composed([*SMALL, *more]), folder, [*SMALL, *more])
    return json.loads((folder / "report.json").read_text())


def test_erasure_cubic_is_the_cubic_step_and_a_distribution_comes_back_in_the_info():
    x, y = table()
    state = F.learn(LOGISTIC, x, y)[0]
    expected = F.unlearn(LOGISTIC, state, x[:6], y[:6], unlearner="cubic")[0]
    new, info = F.unlearn(LOGISTIC, state, x[:6], y[:6], unlearner=Closed())
    assert F.kl(new, expected) < 1e-8 and info.distribution is None
    own = jax.jit(lambda s: F.unlearn(LOGISTIC, s, x[:6], y[:6], None, Closed("independent")))
    info = own(state)[1]
    assert info.status == 0 and info.kl_estimate == np.inf and info.distribution.event_shape == (4,)
    np.testing.assert_allclose(info.distribution.mean, expected.mean, atol=1e-5)
    with pytest.raises(avu.InputError, match=r"event shape \(4,\)"):
        F.unlearn(LOGISTIC, state, x[:6], y[:6], unlearner=Closed("short"))
    with pytest.raises(avu.InputError, match="needs statistic=cubic"):
        F.unlearn(LOGISTIC, state.lowered("gaussian"), x[:6], y[:6], unlearner=Closed())


@pytest.mark.usefixtures("float64")
def test_the_sampled_eubo_of_a_gaussian_is_its_free_energy():
    rows, prior = Rows.of(*table()), LOGISTIC.prior.dense()
    fitted = F.learn(LOGISTIC, *table())[0].posterior
    q = Gaussian(fitted.mean + 0.1, 2 * fitted.precision)
    draws = q.draws(matched_noise(np.random.default_rng(0), 20_000, len(q.mean)))
    requests = SimpleNamespace(prior=jax.tree.map(lambda part: part[None], prior))
    task = SimpleNamespace(requests=requests, retained=rows)
    eubo = sampled_eubo(LOGISTIC.likelihood, task, draws, jax.vmap(q.log_density)(draws))[0]
    assert abs(eubo - free_energy(LOGISTIC.likelihood, prior, rows, q).value) < 0.01


def test_a_stored_model_refuses_a_distribution_that_it_cannot_keep():
    model = avu.fit(rows := customers(), "y", "customer")
    with pytest.raises(avu.InputError, match="cannot keep"):
        model.forget(rows[:3], Closed("normal"))
    assert model.n_rows == len(rows)


@pytest.mark.parametrize("mixture", [False, True])
def test_training_narrows_a_distribution_that_is_too_wide(mixture, tmp_path):
    own = f"network._target_={__file__}:TooWide", f"+network.mixture={mixture}"
    steps = "optimizer=adam", "training.steps=100", "training.learning_rate=0.03"
    rows = train(tmp_path, *own, *steps, "training.steps_per_round=100")["methods"]
    # Untrained, it is 0.8 nats away for each parameter.
    assert rows["avu"]["kl_kind"] == "estimate" and 0 < rows["avu"]["kl_median"] < 0.3
    assert 0 < rows["avu"]["kl_to_exact"] < 0.3


def test_the_example_is_certified_and_a_gaussian_in_disguise_gets_its_exact_figures(tmp_path):
    rule = f"{{_target_:'{__file__}:Closed',form:normal}}"
    report = train(
        tmp_path,
        f"network._target_={ROOT}/examples/student_t.py:StudentT",
        "method=[cubic]",
        f"+method.disguised={rule}",
        "family=flow",
        "evaluation.certificates=true",
        "evaluation.nuts_draws=500",
    )
    figures = {(c["method"], c["name"]): c for c in report["certificates"]}
    for name, slack in {
        "kl_to_refit": 0.0,
        "information_loss": 0.005,
        "irm_objective_7": 0.002,
        "pac_bayes_11": 0.01,
        "risk_data_free_prior": 0.03,
        "risk_learnt_prior": 0.03,
    }.items():
        exact, sampled, own = (figures[method, name] for method in ("cubic", "disguised", "avu"))
        slack += 5 * (sampled["standard_error"] or 0)
        assert sampled["value"] == pytest.approx(exact["value"], abs=slack), name
        assert sampled["kind"] == own["kind"] == "estimate" and np.isfinite(own["value"])
    assert figures["avu", "risk_holdout"]["kind"] == "bound"
    assert report["methods"]["avu"]["kl_to_exact"] < 2 * report["methods"]["cubic"]["kl_to_exact"]
    with pytest.raises(avu.InputError, match="does not chain"):
        train(tmp_path / "chain", "training.steps=0", f"+method.own={rule}", "requests.links=2")


def test_both_stages_train_and_the_report_measures_the_flow(tmp_path, cli):
    settings = "evaluation.certificates=true", "evaluation.nuts_draws=500", "training.steps=60"
    report = train(tmp_path / "flow", "family=flow", *settings)
    rows = report["methods"]
    assert all(row["kl_to_exact_standard_error"] >= 0 < row["seconds"] for row in rows.values())
    kls = {name: row["kl_to_exact"] for name, row in rows.items()}
    assert 0 == kls["nuts"] < kls["refit_flow"] < kls["retrain"] / 3 and kls["avu"] < kls["retrain"]
    assert rows["avu"]["kl_median"] == rows["untrained_flow"]["kl_median"]
    of_flow = {c["name"]: c for c in report["certificates"] if c["method"] == "avu_flow"}
    assert {"kl_to_refit", "information_loss", "pac_bayes_11", "risk_learnt_prior"} <= set(of_flow)
    marginal = report["marginal"]
    for density in ("gaussian", "unlearned"):
        assert np.trapezoid(marginal[density], marginal["grid"]) == pytest.approx(1, abs=0.02)
    assert "most skewed parameter" in (tmp_path / "flow" / "report.html").read_text()
    assert np.abs(F.load_flow(tmp_path / "flow").parameters["last"]["kernel"]).max() > 0
    # The second stage takes nothing from the first.
    alone = train(tmp_path / "gaussian", "training.steps=60")["methods"]
    assert alone["avu"]["kl_median"] == pytest.approx(rows["avu"]["kl_median"], rel=1e-2)
    assert "untrained_flow" not in alone and not (tmp_path / "gaussian" / "flow.npz").exists()
    status, _, err = cli("evaluate", f"run={tmp_path}/flow", "evaluation=table_only")
    (again,) = (tmp_path / "flow").glob("evaluations/*/report.json")
    assert status == 0, err
    assert json.loads(again.read_text())["methods"]["avu"]["kl_to_exact"] == pytest.approx(
        kls["avu"], rel=0.3
    )
    assert cli("gather", tmp_path / "flow")[0] == 0
    assert "KL to the exact posterior" in (tmp_path / "flow" / "table.md").read_text()
