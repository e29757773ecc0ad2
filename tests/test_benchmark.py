"""The benchmark for neural networks: its metrics, budgets, plug-ins, failures and tables."""

import json
import shutil

import numpy as np
import pytest
import yaml
from scipy.stats import entropy, norm

import avu
from avu.reports import plots
from avu.reports.page import report_page
from avu.reports.report import Findings, Line, Plot
from avu.reports.tables import SweepLine, write_sweep_table
from avu.research.evaluation.audits import judged
from avu.research.experiments.jobs import train_job
from avu.research.experiments.launch import composed
from avu.research.experiments.scrubbing import ScrubbingRecipe
from avu.research.experiments.settings import checked
from avu.research.neural import metrics, tuning
from avu.research.neural.budgets import steps_within
from avu.research.neural.trials import TrialSetup
from tests.conftest import ROOT

OWN = """
import jax.numpy as jnp
from flax import nnx
import avu

class Peeks(avu.Scrub):
    def scrub(self, model, inputs):
        return inputs.weights + 0 * inputs.retained.x.sum()

class NotFinite(avu.Scrub):
    def scrub(self, model, inputs):
        return inputs.weights * jnp.nan

def broken(margins):
    raise ZeroDivisionError("no metric")

class Tokens(nnx.Module):
    def __init__(self, n_inputs, n_classes, rngs):
        self.embed, self.last = nnx.Embed(6, 4, rngs=rngs), nnx.Linear(4, n_classes, rngs=rngs)

    def __call__(self, x):
        return self.last(self.embed(x.astype(int)).mean(1))
"""
BRIEF = "experiment=scrub_digits", "training.validation_batches=1", "training.threads=1"
LEFT_OUT = "gradient_ascent", "fisher_scrub", "ssd", "neggrad_plus", "scrub_kd", "scrub_rewind"


def strict(path):
    return json.loads(path.read_text(), parse_constant=pytest.fail)


def train(folder, *overrides):
    overrides = [*BRIEF, *overrides]
    train_job(composed(overrides) | {"run_dir": str(folder)}, folder, overrides)
    return strict(folder / "report.json")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Only the user's own scrub has its steps set by the clock, and nothing depends on them."""
    folder = tmp_path_factory.mktemp("benchmark")
    (folder / "own.py").write_text(OWN)
    small = (
        "recipe.hidden=[12]",
        "recipe.sgd.epochs=15",
        "recipe.members=40",
        "recipe.kinds=[class]",
    )
    steps = "+recipe.steps={amortized_scrub:12,amortized_repair:12,fine_tuning:30,short_retrain:30}"
    own = (
        f"+method.mine._target_={ROOT}/examples/scrub.py:RandomLabels",
        f"+metric.shift._target_={ROOT}/examples/scrub.py:margin_shift",
        *(f"+method.{name}._target_={folder}/own.py:{name}" for name in ("Peeks", "NotFinite")),
        f"+metric.broken._target_={folder}/own.py:broken",
    )
    brief = "training.steps=80", "evaluation.audit_trials=0", "recipe.sweep=[1e-8,1e-5]"
    left_out = (f"recipe.tuning.{name}=null" for name in LEFT_OUT)
    cache = f"evaluation.cache_dir={folder}/cache"
    train(folder / "run", *small, steps, *own, *brief, *left_out, cache)
    return folder / "run"


def test_klom_is_the_kl_between_smoothed_histograms():
    own, other = np.random.default_rng(0).normal(size=(2, 50, 6)) * [1, 1, 1, 3, 300, 1]
    own += [0, 1, 30, 0, 0, np.nan]
    found = metrics.klom(own, other)
    for column in range(5):
        pair = [part[:, column].clip(-100, 100) for part in (own, other)]
        edges = np.histogram_bin_edges(np.concatenate(pair), 20)
        assert found[column] == pytest.approx(
            entropy(*(np.histogram(p, edges)[0] / 50 + 1e-5 for p in pair))
        )
    assert np.isnan(found[5])


@pytest.mark.parametrize(("size", "published"), [(20, 5.1), (50, 1.7), (100, 0.66)])
def test_the_floor_of_klom_is_the_known_one(size, published):
    kls = metrics.klom(*np.random.default_rng(size).normal(size=(2, size, 4000)))
    assert np.percentile(kls, 95) == pytest.approx(published, rel=0.1)


@pytest.mark.parametrize("shift", [0.0, 1.0, -3.0])
def test_u_lira_reaches_the_accuracy_of_the_best_test(shift):
    rng = np.random.default_rng(0)
    joined = metrics.halves(400, 50, rng)
    margins = rng.normal(size=joined.shape) + shift * joined + 10 * rng.normal(size=50)
    assert (joined.sum(0) == 200).all()
    assert metrics.u_lira(margins, joined) == pytest.approx(norm.cdf(abs(shift) / 2), abs=0.02)


def test_steps_fill_most_of_their_time_and_no_more():
    steps = steps_within(lambda count: 0.02 + 0.001 * count, 0.2, 40)
    assert 0.16 < 0.02 + 0.001 * steps <= 0.2
    assert steps_within(lambda count: 1.0 + count, 0.2, 40) == 1


def test_the_edge_of_a_grid_is_named():
    grid = {"rate": [1, 2, 3], "lambda_": [4, 5, 6], "fixed": [7]}
    assert tuning.edges(grid, {"rate": 2, "lambda_": 5, "fixed": 7}) == []
    said = tuning.edges(grid, {"rate": 3, "lambda_": 4, "fixed": 7})
    assert said == ["rate is the greatest tried", "lambda is the least tried"]


@pytest.mark.parametrize(
    ("informed", "verdict"),
    [((0.7, 0.6), "caught"), ((0.7, 0.45), "inconclusive"), ((0.3, 0.2), "passed")],
)
def test_the_verdict_follows_the_strongest_attack(informed, verdict):
    erased = {"auc": 0.5, "auc_two_sided": 0.5, "auc_interval": [0.45, 0.55]}
    result = judged(
        {"erased": erased, "informed": {"auc": informed[0], "auc_interval": [informed[1], 0.9]}}
    )
    assert (result["verdict"], result["strongest"] == "informed") == (verdict, verdict != "passed")


def test_a_trained_scrub_removes_a_class(run):
    report = strict(run / "report.json")
    rows = {name: row for name, row in report["methods"].items() if not row["failed"]}
    kls = {name: row["predictive_kl"] for name, row in rows.items()}
    assert kls["retrain"] < kls["none"] / 10
    assert max(kls["amortized_scrub"], kls["amortized_repair"]) < kls["none"] / 2
    assert rows["retrain"]["klom"] < 3.5 and rows["none"]["klom"] > 9
    assert rows["retrain"]["u_lira"] == pytest.approx(0.5, abs=0.06)
    for row in rows.values():
        assert row["klom"] == max(row[f"klom_{group}"] for group in metrics.GROUPS)
        assert row["seconds"] > 0 and "information_median" in row and "kl_median" not in row
    sweep = report["lambda_sweep"]["class"]["newton_scrub"]
    assert sweep["information"][0] > sweep["information"][1]
    assert sweep["loss_retained"][0] < sweep["loss_retained"][1]


def test_a_users_scrub_is_tuned_timed_and_labelled_and_failures_are_recorded(run):
    report, steps = strict(run / "report.json"), yaml.safe_load((run / "config.yaml").read_text())
    mine, peeks, not_finite = (report["methods"][name] for name in ("mine", "Peeks", "NotFinite"))
    assert mine["steps"] == steps["recipe"]["steps"]["mine"] and not mine["failed"]
    assert set(mine["settings"]["class"]) == {"rate", "share"} and "retained" in mine["reads"]
    assert peeks["failed"] == not_finite["failed"] == 1 and not peeks["reads_retained"]
    assert "reads_retained = True" in peeks["error"] and "not finite" in not_finite["error"]
    assert "line 8 of own.py" in peeks["error"] and not_finite["error_test"] is None
    assert report["failures"] == {"the metric broken": "ZeroDivisionError: no metric"}
    assert all(text in (run / "report.html").read_text() for text in ("Peeks failed", "no metric"))
    (log,) = run.glob("wandb/offline-run-*/*.wandb")
    assert all(
        text in log.read_bytes() for text in (b"plots/klom", b"tables/means", b"weights.npz")
    )


def test_the_saved_margins_give_the_reported_figures(run):
    saved, row = np.load(run / "margins.npz"), strict(run / "report.json")["methods"]["mine"]
    shared = {key: saved[f"class/0/{key}"] for key in ("retrained", *metrics.GROUPS)}
    margins = avu.Margins(saved["class/0/unlearned/mine"], **shared)
    gaps = (margins.unlearned.mean(0) - margins.retrained.mean(0))[margins.erased]
    assert row["shift"] == pytest.approx(np.abs(gaps).mean())
    assert row["klom_test"] == pytest.approx(
        np.percentile(metrics.klom(*margins[:2])[margins.test], 95)
    )
    assert row["u_lira"] == metrics.u_lira(saved["class/0/attacked/mine"], saved["class/0/joined"])


def test_a_sweep_of_evaluations_keeps_the_steps_and_is_gathered(run, cli, tmp_path, monkeypatch):
    fewer = (
        f"recipe.tuning.{name}=null" for name in ("newton_scrub", "fine_tuning", "short_retrain")
    )
    command = "evaluate", "-m", f"run={run}", "+method.Peeks=null", "+method.NotFinite=null", *fewer
    status, _, err = cli(
        *command, "requests.seed=0,1", "recipe.members=40,3", f"run_dir={tmp_path}/sweep"
    )
    assert status == 0, err
    first, again, few = (
        strict(f / "report.json") for f in (run, *(tmp_path / "sweep" / j for j in "01"))
    )
    assert again["methods"]["mine"]["klom"] == first["methods"]["mine"]["klom"]
    assert few["methods"]["none"]["klom"] is None and "floor" in few["klom_withheld"]["class"]
    (log,) = (tmp_path / "sweep" / "3").glob("wandb/offline-run-*/*.wandb")
    assert b"requests.seed=1" in log.read_bytes()
    assert cli("gather", tmp_path / "sweep")[0] == 0
    table, tex = ((tmp_path / "sweep" / f"table.{own}").read_text() for own in ("md", "tex"))
    assert all(
        text in table for text in ("members 40, class", "Amortized scrub", "mine (R)", " to ")
    )
    assert table.count("**") == 8 and tex.count(r"\textbf") == 4 and r"\toprule" in tex
    assert (tmp_path / "sweep" / "time.png").read_bytes().startswith(b"\x89PNG")
    lines = json.loads(cli("gather", tmp_path / "sweep" / "0", "--metric", "shift", "--json")[1])
    assert {n["method"]: n["kl"] for n in lines} == {
        k: v["shift"] for k, v in again["methods"].items()
    }
    assert "no figure 'shoft'" in cli("gather", tmp_path / "sweep", "--metric", "shoft")[2]
    assert (
        "cannot change"
        in cli("evaluate", f"run={run}", "recipe.split_seed=5", f"run_dir={tmp_path}/x")[2]
    )


@pytest.mark.usefixtures("float64")
def test_ensembles_are_cached_and_no_seed_of_requests_reaches_the_pool(tmp_path, monkeypatch):
    given = "experiment=scrub_digits", f"evaluation.cache_dir={tmp_path}", "recipe.sgd.epochs=1"
    first, other = (
        ScrubbingRecipe(checked(composed([*given, f"requests.seed={k}"]))) for k in (0, 1)
    )
    pool = {row.tobytes() for row in first._pool.x}
    assert not pool & {row.tobytes() for part in (other._rows, other._test) for row in part.x}
    setup, rows, seeds = first._setup, first._rows, np.arange(2)
    trained = setup.ensemble(rows, seeds)
    monkeypatch.setattr(TrialSetup, "_trained", lambda *_: np.zeros((2, 1)))
    np.testing.assert_array_equal(setup.ensemble(rows, seeds), trained)
    assert not setup.ensemble(rows.without(slice(1)), seeds).any()


def test_a_network_on_tokens_loses_only_the_methods_that_cannot_serve_it(run, tmp_path):
    y = np.arange(300) % 3
    x = np.random.default_rng(0).integers(4, size=(300, 5)) + y[:, None]
    np.savez(tmp_path / "tokens.npz", x=x, y=y)
    shutil.copy(run.parent / "own.py", tmp_path)
    others = (*LEFT_OUT, "newton_scrub", "fine_tuning", "short_retrain", "untrained_scrub")
    report = train(
        tmp_path / "run",
        *(f"data.path={tmp_path}/tokens.npz", f"recipe.module={tmp_path}/own.py:Tokens"),
        *("recipe.members=2", "recipe.kinds=[uniform]", "recipe.sgd.epochs=5", "training.steps=2"),
        *("+recipe.steps={amortized_scrub:8,amortized_repair:8}", "evaluation.audit_trials=8"),
        *("evaluation.cache_dir=null", "evaluation.certificates=false", "tracking.mode=disabled"),
        *(f"++recipe.tuning.{name}=null" for name in others),
    )
    failed = {name: row["failed"] for name, row in report["methods"].items()}
    assert failed == {"none": 0, "amortized_scrub": 1, "amortized_repair": 0, "retrain": 0}
    assert "amortized_scrub failed" in (tmp_path / "run" / "report.html").read_text()


def test_a_field_that_is_set_is_no_longer_tuned():
    own = f"+method.a._target_={ROOT}/examples/scrub.py:RandomLabels", "+method.a.rate=0.02"
    recipe = ScrubbingRecipe(checked(composed([*BRIEF, *own])))
    assert list(recipe._grids["a"]) == ["share"] and recipe._own["a"].rate == 0.02
    with pytest.raises(avu.InputError, match="cannot tune it"):
        ScrubbingRecipe(checked(composed([*BRIEF, *own, "+recipe.tuning.a={rate:[0.1]}"])))


def test_a_figure_that_is_no_kl_is_best_nearest_to_retrainings(tmp_path):
    values = {"none": -2.0, "ssd": 0.75, "retrain": 0.5}
    lines = [SweepLine("all runs", name, own, quantity="shift") for name, own in values.items()]
    table = write_sweep_table(lines, tmp_path)[0].read_text()
    assert "**0.750**" in table and table.count("**") == 2


def test_a_plot_that_fails_is_recorded_and_the_others_are_drawn():
    good, bad = (
        Plot(name, "x", "y", [Line("a", [1, 2], y)]) for name, y in (("A", [1, 2]), ("B", [1] * 3))
    )
    report = {"findings": Findings("Two plots.", [], [], [bad, good]), "certificates": []}
    page = report_page(report)
    assert page.count("<img") == 1 and list(report["failures"]) == ["the plot 'B'"]
    assert "failed" in page and list(plots.report_plots(report, "png")) == ["A"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("recipe.tuning.fine_tuning.rate=[0.1]", "same number of settings"),
        ("recipe.tuning.ssd.selection=[3,-1]", "ssd.selection.1 must be greater than 0"),
        ("+recipe.tuning.ssd.selecton=3", "needs values of exactly selection, dampening"),
        ("method=[newton]", "method.newton must be a subclass of avu.Scrub"),
        ("model=probit", "does not read model"),
        ("evaluation.nuts_draws=5", "does not read evaluation.nuts_draws"),
        ("requests.kinds=[class]", "does not read requests.kinds"),
        ("recipe.dropout=0.5", "does not read recipe.dropout"),
        ("+recipe.steps.sdd=4", "recipe.steps names 'sdd'"),
        (f"+method.ssd._target_={ROOT}/examples/scrub.py:RandomLabels", "already a method"),
        (f"+method.a._target_={ROOT}/examples/scrub.py:RandomLabels +method.a.rat=1", "'rat'"),
        (f"+metric.a._target_={ROOT}/examples/scrub.py:margin_shift +metric.a.powr=3", "powr"),
        (f"+metric.klom._target_={ROOT}/examples/scrub.py:margin_shift", "already a figure"),
    ],
)
def test_a_key_that_would_be_ignored_or_unfair_is_refused(tmp_path, overrides, message):
    with pytest.raises(avu.InputError, match=message):
        train(tmp_path, *overrides.split())


@pytest.mark.parametrize(
    "overrides",
    [
        "experiment=smoke +metric.a._target_=a.py:f",
        "experiment=head method=[newton]",
        "experiment=renyi training.steps=3",
    ],
)
def test_the_other_recipes_refuse_what_they_do_not_read(cli, tmp_path, overrides):
    status, _, err = cli("train", *overrides.split(), f"run_dir={tmp_path}")
    assert status == 2 and "does not read" in err
