"""Files that released versions wrote must open whole, and give the numbers that they gave then."""

import json
import re
import shutil

import numpy as np
import pytest
import yaml

import avu
from avu import functional as F
from avu.core.archive import read_archive
from avu.migrations import run_folder, scrubber
from avu.reports.report import headline
from avu.research.experiments.run_folder import RunFolder
from tests.conftest import ROOT
from tests.fixtures.models.record import variants

FIXTURES = ROOT / "tests" / "fixtures"
MODELS = FIXTURES / "models"
NAMES = sorted(path.stem for path in MODELS.glob("*.avu"))
RUNS = ["first", "third", "sgd", "universal", "sets"]
pytestmark = pytest.mark.filterwarnings("ignore::avu.AvuWarning")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def parsed(path):
    return json.loads(path.read_text(encoding="utf-8"))


def members(path):
    with np.load(path) as archive:
        arrays = dict(archive)
    return json.loads(arrays.pop("__header__").tobytes()), arrays


def assert_gives(model, then, sds):
    """The posterior is within `sds` standard deviations."""
    posterior, sd = model.posterior, np.sqrt(np.diag(then["covariance"]))
    assert (model.n_rows, posterior.names) == (then["n_rows"], then["names"])
    assert np.abs((posterior.mean - then["mean"]) / sd).max() < sds
    assert np.abs((posterior.covariance - then["covariance"]) / np.outer(sd, sd)).max() < sds


def kl_to(model, then):
    """KL(model || then), from the two posteriors alone. At the mode, the mean's term of it."""
    q, precision = model.posterior, np.linalg.pinv(then["covariance"], hermitian=True)
    of_mean = (q.mean - then["mean"]) @ precision @ (q.mean - then["mean"]) / 2
    if model.statistic == "mode":
        return of_mean
    ratios = np.linalg.eigvals(precision @ q.covariance).real
    return of_mean + (ratios - 1 - np.log(ratios)).sum() / 2


@pytest.mark.parametrize("name", NAMES)
def test_a_model_file_verifies_serves_a_request_and_keeps_its_prior(name, tmp_path):
    then, path = parsed(MODELS / f"{name}.json"), tmp_path / "m.avu"
    shutil.copyfile(MODELS / f"{name}.avu", path)
    model = avu.load(path, then["code"] and str(MODELS / then["code"]))
    assert model.verify(then["head"]) == then["head"]
    assert_gives(model, then["stored"], 1e-9)
    assert model.receipts[-1].method == then["stored"]["method"]
    assert model.kl_estimate == pytest.approx(then["stored"]["kl_estimate"], rel=1e-9, abs=0)

    table = variants()[name.split("-")[0]][0]
    rows = table[5:10] if "vectors" in name else MODELS / f"{name}.csv"
    near = MODELS / "neighbours.csv" if "series" in name else None
    receipt = model.forget(rows, tolerance=np.inf, neighbours=near)
    model.save(path)
    saved = avu.load(path)
    assert (saved.verify(), receipt.previous) == (receipt.hash, then["head"])
    assert "upgraded the model file from format" in saved.receipts[-1].notes[-1]
    assert saved.kl_estimate >= then["stored"]["kl_estimate"] > 0
    if "refit" in then and "draws" not in name:  # sampling error hides that of moved draws
        measured = kl_to(saved, then["refit"])
        assert measured / 3 < saved.kl_estimate < 100 * measured + 1e-8
    # Another update serves now, and both results are within their estimates of the refit.
    reach = np.sqrt(then["further"]["kl_estimate"]) + np.sqrt(saved.kl_estimate)
    # At the mode the estimate is of the point alone, and the noise also moves the covariance.
    assert_gives(saved, then["further"], 0.2 if model.statistic == "mode" else min(2 * reach, 0.3))
    if "refit" in then and "draws" not in name:
        model.refit(table[10:])
        assert_gives(model, then["refit"], 1e-4)


@pytest.mark.parametrize(
    "path", [*MODELS.glob("*.avu"), *FIXTURES.glob("*.avu")], ids=lambda path: path.stem
)
def test_saving_a_model_file_again_logs_its_upgrade_and_keeps_the_rest(path, tmp_path):
    model = avu.load(path)
    head = model.verify()
    model.save(tmp_path / "m.avu")
    (then, old), (now, new) = members(path), members(tmp_path / "m.avu")
    *kept, upgrade = now["receipts"]
    assert kept == then["receipts"] and (upgrade["method"], upgrade["previous"]) == (
        "upgrade",
        head,
    )
    same = then.keys() - {"version", "drift", "heading", "salt", "receipts", "weights"}
    for key in same:  # a section gains the defaults that the old format left out
        kept = now[key] | then[key] if isinstance(then[key], dict) else then[key]
        assert now[key] == kept, key
    if "point" in old:  # a softmax's was in orthonormal contrasts
        assert np.linalg.norm(new.pop("mean")) == pytest.approx(np.linalg.norm(old.pop("point")))
    assert set(new) == set(old) - {"stretch"}
    for name in new.keys() - {"sizes"}:
        np.testing.assert_array_equal(new[name], old[name], strict=True)
    with pytest.warns(avu.AvuWarning, match="upgraded after that hash"):
        assert avu.load(tmp_path / "m.avu").verify(head) == upgrade["hash"]


@pytest.mark.parametrize("array", ["stretch", "point"])
def test_an_old_file_is_verified_as_it_was_stored(array, tmp_path):
    with np.load(MODELS / "mode-v5.avu") as archive:
        arrays = dict(archive)
    with (tmp_path / "m.avu").open("wb") as file:
        np.savez(file, **arrays | {array: arrays[array] + 1e-9})
    with pytest.raises(avu.VerificationError, match="not the one in the last receipt"):
        avu.load(tmp_path / "m.avu")


@pytest.mark.parametrize("name", RUNS)
def test_an_unfinished_run_resumes_to_the_weights_that_its_release_reached(name, cli, tmp_path):
    """`resumed` has what the release wrote when it went on from the checkpoint in `run`."""
    then = FIXTURES / f"unfinished-{name}"
    run = shutil.copytree(then / "run", tmp_path / "run")
    # Only a run that starts again would write this line anew.
    marked = json.dumps({**parsed(run / "metrics.jsonl"), "mark": 1})
    (run / "metrics.jsonl").write_text(marked + "\n")
    status, _, err = cli(*command_of(run))
    assert status == 0, err
    kept, last = (run / "metrics.jsonl").read_text().splitlines()
    assert kept == marked and json.loads(last)["step"] == 6
    (header, weights), (old_header, old) = (
        members(folder / "weights.npz") for folder in (run, then / "resumed")
    )
    assert set(weights) == set(old)
    if header["format"] == "weights":
        assert header["provenance"] == old_header["provenance"] | {"adds_rows": False}
        kinds = {"universal": "universal", "sets": "custom:DeepSets"}
        assert header["network"] == kinds.get(name, "structured")
    assert not re.search(r"_target_: avu\.", (run / "config.yaml").read_text())
    # The last two steps move the weights by 0.03 or more, and a lost momentum nearly as far.
    distance = np.sqrt(sum(np.sum((weights[key] - old[key]) ** 2) for key in old))
    assert distance < 0.002


@pytest.mark.parametrize("name", RUNS)
def test_a_finished_run_is_evaluated_as_its_release_did(name, cli, tmp_path):
    run = FIXTURES / f"unfinished-{name}" / "resumed"
    status, _, err = cli("evaluate", f"run={run}", "run_dir=again")
    assert status == 0, err
    then, now = (parsed(folder / "report.json")["methods"] for folder in (run, tmp_path / "again"))
    assert set(now) == set(then)
    for method, old in then.items():
        # A descent that has diverged magnifies the last bits, which differ between CPUs.
        share = 0.2 if float(old["kl_median"]) > 100 else 1e-3
        expected = pytest.approx(float(old["kl_median"]), rel=share, abs=1e-9)
        assert headline(now[method])[1] == expected


def test_a_run_of_the_map_of_draws_takes_the_flow_with_one_notice(cli, tmp_path):
    old = FIXTURES / "unfinished-draws"
    # Chains as short as the recorded ones often fail their diagnostics.
    longer = "evaluation.nuts_draws=1000"
    status, _, err = cli("evaluate", f"run={old / 'resumed'}", "run_dir=again", longer)
    assert status == 0 and err.count("warning:") == err.count("has replaced") == 1, err
    rows = parsed(tmp_path / "again" / "report.json")["methods"]
    assert headline(rows["avu"])[0] == "kl_upper"
    assert rows["avu"]["kl_to_exact"] < rows["retrain"]["kl_to_exact"]
    run = shutil.copytree(old / "run", tmp_path / "run")
    status, _, err = cli(*command_of(run))
    assert status == 0 and err.count("warning:") == err.count("trains afresh") == 1, err
    kept = (folder / "checkpoint.npz" for folder in (old / "run", run / "map-of-draws"))
    assert len({path.read_bytes() for path in kept}) == 1 and (run / "flow.npz").exists()


def command_of(run):
    return "train", *yaml.safe_load((run / "config.yaml").read_text())["overrides"]


@pytest.mark.parametrize("name", ["first", "sgd"])
def test_an_old_checkpoint_refuses_other_settings_and_stays_as_it_was(name, cli, tmp_path):
    run = shutil.copytree(FIXTURES / f"unfinished-{name}" / "run", tmp_path / "run")
    before = (run / "checkpoint.npz").read_bytes(), (run / "config.yaml").read_bytes()
    status, _, err = cli(*command_of(run), "training.learning_rate=0.5")
    assert status == 2 and "training.learning_rate differs" in err
    assert ((run / "checkpoint.npz").read_bytes(), (run / "config.yaml").read_bytes()) == before


@pytest.mark.parametrize("name", ["scrub", "descent"])
def test_a_run_of_an_earlier_scrub_takes_todays_with_one_notice(name, cli, tmp_path):
    run = FIXTURES / f"unfinished-{name}" / "resumed"
    status, _, err = cli("evaluate", f"run={run}", "run_dir=again")
    assert status == 0 and err.count("warning:") == err.count("has been replaced") == 1, err
    then, now = (parsed(folder / "report.json")["methods"] for folder in (run, tmp_path / "again"))
    assert set(now) == {*then, "amortized_repair", "untrained_scrub"}
    for method in ("none", "retrain"):
        assert now[method]["predictive_kl"] == pytest.approx(then[method]["predictive_kl"], 1e-3)
    assert all(row["failed"] == 0 and "kl_median" not in row for row in now.values())


def test_an_unfinished_run_of_an_earlier_descent_trains_afresh_by_its_own_command(cli, tmp_path):
    run = shutil.copytree(FIXTURES / "unfinished-descent" / "run", tmp_path / "run")
    before = (run / "checkpoint.npz").read_bytes()
    status, _, err = cli(*command_of(run))
    assert status == 0 and err.count("warning:") == err.count("trains afresh") == 1, err
    assert (run / "second-scrub" / "checkpoint.npz").read_bytes() == before


def test_a_scrubber_of_format_1_opens_and_a_thinned_grid_is_left_out():
    stored = read_archive(FIXTURES / "scrubber-v1.npz", "scrubber", scrubber.VERSION)
    with pytest.warns(avu.AvuWarning, match="serves untrained"):
        assert scrubber.upgraded(*stored, {"today's": 0}) == {"today's": 0}
    tuning = {"amortized_scrub": {"lambda": [1, 2]}, "ssd": {"selection": [1, 2], "dampening": 1}}
    recipe = {"tuning": tuning | {"neggrad_plus": {"rate": [1, 2], "ascent": [1, 2]}}}
    assert scrubber.upgraded_recipe(recipe)["tuning"] == tuning | {"neggrad_plus": None}


def test_the_first_scrubs_training_is_set_aside_with_one_notice(tmp_path):
    run = shutil.copytree(FIXTURES / "unfinished-scrub" / "run", tmp_path / "run")
    record = RunFolder(run).read_config()
    run_folder.retire_training(run, "amortized")
    assert (run / "checkpoint.npz").exists()
    with pytest.warns(avu.AvuWarning, match="trains afresh") as notices:
        run_folder.retire_training(run, "scrubbing")
    assert len(notices) == 1 and [path.name for path in run.iterdir()] == ["first-scrub"]
    assert RunFolder(run / "first-scrub").read_config() == record


def test_format_1_ignored_unknown_keys_so_they_are_dropped():
    record = yaml.safe_load((FIXTURES / "run-v1" / "config.yaml").read_text())
    expected = run_folder.upgraded(record)
    record["optimizer"], record["training"]["momentum"] = "sgd", 0.9
    record["network"]["_target_"] = record["tasks"]["shapes"]["narrow"]["note"] = "never read"
    assert run_folder.upgraded(record) == expected


@pytest.mark.parametrize(
    ("name", "method"), [("first", "avu"), ("universal", "avu"), ("sets", "custom:DeepSets")]
)
def test_weights_of_formats_1_to_3_load_from_their_run(name, method):
    run = FIXTURES / f"unfinished-{name}" / "resumed"
    network, provenance = F.load_unlearner(run)
    header, arrays = members(run / "weights.npz")
    assert (network.name, network.kind == "universal") == (method, name == "universal")
    assert vars(provenance) == header["provenance"] | {"adds_rows": False}
    np.testing.assert_equal(F.load_unlearner(run).parts()[1], arrays)


@pytest.mark.parametrize(
    ("run", "quantity"),
    [
        ("run-v1", "kl"),
        ("finished-head", "kl"),
        ("finished-renyi", "kl"),
        ("unfinished-draws/resumed", "kl_upper"),
        ("unfinished-wide/resumed", "point_error"),
        ("unfinished-scrub/resumed", "information"),
        ("unfinished-descent/resumed", "information"),
    ],
)
def test_an_old_report_is_gathered_under_the_name_of_what_it_measured(run, quantity, cli):
    then = parsed(FIXTURES / run / "report.json")["methods"]
    for method, row in RunFolder(FIXTURES / run).read_report()["methods"].items():
        assert row[f"{quantity}_max"] == then[method]["kl_max"]
        assert ("kl_median" in row) == (quantity == "kl")
    lines = json.loads(cli("gather", FIXTURES / run, "--out", ".", "--json")[1])
    assert {line["quantity"] for line in lines} == {quantity}
    medians = {name: float(row["kl_median"]) for name, row in then.items()}
    assert {line["method"]: float(line["kl"]) for line in lines} == pytest.approx(medians)


def test_a_run_of_the_deleted_head_recipe_takes_the_mode_with_one_notice(cli, tmp_path):
    status, _, err = cli("evaluate", f"run={FIXTURES / 'finished-head'}", "run_dir=again")
    assert status == 0 and err.count("warning:") == err.count("at the mode") == 1, err
    then, now = (
        parsed(path / "report.json") for path in (FIXTURES / "finished-head", tmp_path / "again")
    )
    assert "240 of" in then["findings"]["description"] and "50 parameters" in str(now["findings"])
    assert {row[2] for row in now["findings"]["tables"][0]["rows"]} == {240}


def test_a_run_of_a_published_experiment_is_evaluated_as_its_release_did(cli, tmp_path):
    status, _, err = cli("evaluate", f"run={FIXTURES / 'finished-renyi'}", "run_dir=again")
    assert status == 0, err
    then, now = (
        parsed(path / "report.json")["methods"]["alpha 1.25"]
        for path in (FIXTURES / "finished-renyi", tmp_path / "again")
    )
    assert now == pytest.approx(then, rel=1e-4)


def test_a_cross_validation_record_is_compared_as_it_was_stored(cli):
    then = parsed(FIXTURES / "cv-v1.json")
    status, out, err = cli(
        "compare", FIXTURES / "cv-v1.json", shutil.copy(FIXTURES / "cv-v1.json", "b.json"), "--json"
    )
    assert status == 0, err
    now = json.loads(out)["b.json"]
    assert (now["elpd"], now["se"]) == pytest.approx((then["elpd"], then["se"]))
