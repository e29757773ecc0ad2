"""Each preset beyond the main experiment, end to end at a small size."""

import json
import shutil
import warnings
from pathlib import Path

import hydra
import numpy as np
import pytest
import yaml
from omegaconf import OmegaConf

import avu
from avu.core.errors import InputError
from avu.reports.report import headline
from avu.research.experiments.gathering import gather_sweep
from avu.research.experiments.jobs import train_job
from avu.research.experiments.launch import composed, config_folder
from avu.research.experiments.settings import checked
from tests import programs
from tests.conftest import ROOT

BRIEF = "training.validation_batches=1", "training.threads=1", "evaluation.cache_dir=null"


def train(folder, *overrides):
    overrides = [*overrides, "tracking.mode=disabled", f"run_dir={folder}"]
    with hydra.initialize_config_dir(str(config_folder()), version_base="1.3"):
        config = OmegaConf.to_container(hydra.compose("train", overrides), resolve=True)
    train_job(config, folder, overrides)
    report = json.loads((folder / "report.json").read_text(), parse_constant=pytest.fail)
    for row in report["methods"].values():
        quantity, _ = headline(row)
        assert {f"{quantity}_mean", f"{quantity}_max", "failed"} <= set(row)
    assert {line.method for line in gather_sweep(folder)} == set(report["methods"])
    return report


def test_the_renyi_conjecture_holds_only_for_the_kl(tmp_path):
    methods = train(tmp_path, "experiment=renyi", "recipe.alphas=[1,1.25]", "recipe.tables=2")[
        "methods"
    ]
    assert (
        methods["alpha 1"]["total_variation"]
        < 1e-10
        < 0.01
        < methods["alpha 1.25"]["total_variation"]
    )


def test_the_lambda_grid_on_moons(tmp_path):
    overrides = "recipe.thresholds=[0.5,1e-5]", "recipe.families=[full]", "method=[none]"
    scores = {
        name: row["kl_of_predictions"]["erased"]
        for name, row in train(tmp_path, "experiment=moons", *overrides)["methods"].items()
    }
    assert scores["eubo full 0.5"] == pytest.approx(scores["none"], rel=0.01)
    assert 100 * scores["avu"] < scores["reverse_kl full 1e-05"] < scores["none"] / 2
    assert (tmp_path / "report.html").read_text().count("<img") == 2


def test_an_unlearner_trains_on_a_numpyro_prior_predictive(tmp_path):

    rng = np.random.default_rng(0)
    x = rng.normal(size=100)
    np.savetxt(
        table := tmp_path / "t.csv",
        np.c_[x, x + rng.logistic(size=100) > 0],
        delimiter=",",
        header="x,y",
        comments="",
    )
    function = f"{Path(programs.__file__)}:logistic"
    overrides = (
        f"model.fn={function}",
        f"data.path={table}",
        "data.target=y",
        "statistic=gaussian",
        "method=[newton]",
    )
    methods = train(
        tmp_path / "run",
        "experiment=numpyro",
        *overrides,
        *BRIEF,
        "training.steps=150",
        "requests.count=4",
    )["methods"]
    assert methods["avu"]["kl_median"] < methods["newton"]["kl_median"]
    with (
        pytest.raises(InputError, match="trained with model=numpyro"),
        pytest.warns(avu.AvuWarning),
    ):
        avu.fit(table, "y").forget(avu.read_table(table).take([0]), unlearner=tmp_path / "run")


def test_a_trained_flow_is_exact_on_a_conjugate_model(tmp_path):
    shapes = "tasks.shapes.wide=null", "tasks.shapes.medium={parameters:4,rows:64,erased:8,batch:2}"
    sizes = "training.steps=4", "requests.count=1", "evaluation.nuts_draws=500", "method=[]"
    report = train(
        tmp_path,
        "experiment=exact_draws",
        "model=linear_known_noise",
        "data=simulated",
        *shapes,
        *sizes,
        *BRIEF,
    )
    assert report["methods"]["avu"]["kl_upper_median"] == pytest.approx(0, abs=1e-8)
    assert {row["kind"] for row in report["certificates"]} == {"estimate"}
    assert avu.functional.load_flow(tmp_path).parameters


def test_the_head_preset_erases_a_sixth_of_the_rows_behind_a_frozen_extractor(tmp_path):
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=600)
    np.savez(tmp_path / "features.npz", x=rng.normal(size=(600, 4)) + 2 * np.eye(4)[y], y=y)
    given = "experiment=head", f"data.path={tmp_path}/features.npz"
    for name, more, size in (("plain", [], 15), ("extracted", ["recipe.extractor=16"], 51)):
        report = train(tmp_path / name, *given, *more)
        none, cubic = (report["methods"][method] for method in ("none", "cubic"))
        assert cubic["point_error_median"] < none["point_error_median"] / 30
        assert cubic["error_test"] < 0.25 and report["findings"]["tables"][0]["rows"][0][2] == 80
        page = (tmp_path / name / "report.html").read_text()
        assert f"has {size} parameters. Its features are not unlearnt" in page


def test_the_variants_of_the_ablation_differ_only_in_their_design():
    preset = OmegaConf.load(config_folder() / "experiment" / "ablation.yaml")
    names = preset.hydra.sweeper.params.variant.split(",")
    assert set(names) == {path.stem for path in (config_folder() / "variant").glob("*.yaml")}
    configs = [checked(composed(["experiment=ablation", f"variant={name}"])) for name in names]
    assert len({repr((c.network, c.statistic, c.objective)) for c in configs}) == len(names)
    assert len({repr((c.tasks, c.data, c.training, c.requests, c.method)) for c in configs}) == 1


def test_the_ablation_ends_with_its_table_even_if_a_job_fails(cli, tmp_path):
    small = "training.steps=2", "seed=0", "requests.count=1", "tracking.mode=disabled", *BRIEF
    sweep = "variant=cubic,deep_sets_no_draw", "network.depth=1,2", f"run_dir={tmp_path}"
    status, out, err = cli("train", "-m", "experiment=ablation", *sweep, *small)
    assert status == 2 and "network.depth must" in err
    assert "network=deep_sets" in out
    assert "network=deep_sets" in (tmp_path / "3" / "report.html").read_text()
    table = out.split("Tables: ")[1].splitlines()
    assert sum("failed jobs: 1" in line for line in table) == 2
    assert sum(line.startswith("baseline") for line in table) == 3
    methods = json.loads((tmp_path / "1" / "report.json").read_text())["methods"]
    (line,) = (line for line in table if line.startswith("network.depth=2 cubic"))
    kls = [methods[name]["kl_median"] for name in ("avu", "avu", "none", "newton", "cubic")]
    assert list(map(float, line.split()[-5:])) == pytest.approx(kls, rel=0.06)
    assert "conditional (5)" in (tmp_path / "ablation.tex").read_text()


def test_the_wide_recipe_compares_the_methods_and_their_budgets(cli, tmp_path):
    with warnings.catch_warnings(action="error", category=avu.AvuWarning):
        status, out, err = cli(
            *("train", "experiment=wide", f"run_dir={tmp_path}", "data.path=digits"),
            *("recipe.features=16", "recipe.sizes=[5,40]", "requests.count=2"),
            "recipe.budget.sigma=1",
        )
    assert status == 0 and "network" not in err, err
    report = json.loads((tmp_path / "report.json").read_text())
    errors = {name: row["point_error_median"] for name, row in report["methods"].items()}
    assert errors["certified_removal"] == pytest.approx(errors["newton"], rel=1e-2)
    assert errors["none"] > 100 * errors["cubic"] and errors["polish"] < 1e-8
    budgets = report["findings"]["tables"][1]["rows"]
    assert [row[0] for row in budgets] == ["certified_removal", "cubic"]


@pytest.mark.parametrize("job", ["resume", "evaluate run", "evaluate resumed"])
def test_an_old_wide_run_takes_the_closed_form_with_one_notice(job, cli, tmp_path):
    old = shutil.copytree(ROOT / "tests" / "fixtures" / "unfinished-wide", tmp_path / "old")
    if job == "resume":
        typed = yaml.safe_load((old / "run" / "config.yaml").read_text())["overrides"][:-1]
        output, command = old / "run", ["train", *typed]
    else:
        output, command = tmp_path / "new", ["evaluate", f"run={old / job.split()[1]}"]
    status, _, err = cli(*command, f"run_dir={output}")
    assert status == 0 and err.count("warning:") == err.count("no longer uses a network") == 1, err
    then, now = (
        json.loads((folder / "report.json").read_text())["methods"]
        for folder in (old / "resumed", output)
    )
    assert set(now) == set(then) - {"avu"}
    for method in ("none", "newton", "cubic"):
        expected = pytest.approx(then[method]["kl_median"], rel=1e-4)
        assert now[method]["point_error_median"] == expected
