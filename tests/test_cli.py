import csv
import io
import json

import numpy as np
import pytest

import avu
from avu.unlearners.amortized import Amortized, shipped_weights
from tests.problems import customers

TABLE = customers()


@pytest.fixture(autouse=True)
def fitted(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    for name, part in (("data", TABLE), ("rows", TABLE[:20]), ("rest", TABLE[20:])):
        part.to_csv(f"{name}.csv", index=False)
    status, out, _ = cli(
        "fit", "data.csv", "--target", "y", "--id", "customer", "--out", "m.avu", "--json"
    )
    assert (status, json.loads(out)["n_rows"]) == (0, 300)


def result(cli, *arguments):
    status, out, err = cli(*arguments, "--json")
    assert status == 0, err
    return json.loads(out)


def test_the_commands_agree_with_the_library(cli, tmp_path):
    model = avu.fit(TABLE, "y", "customer")
    expected, receipt = model.forget(TABLE[:20]), result(cli, "forget", "m.avu", "rows.csv")
    assert (receipt["method"], receipt["n_erased"]) == ("avu", 20)
    assert receipt["kl_estimate"] == pytest.approx(expected.kl_estimate)
    shown = result(cli, "show", "m.avu")
    assert (shown["names"], shown["n_rows"]) == (model.posterior.names, 280)
    np.testing.assert_allclose(shown["covariance"], model.posterior.covariance)
    certified = result(cli, "certify", "m.avu", "--retained", "rest.csv", "--html", "report.html")
    assert certified["kl"] == pytest.approx(model.certify(TABLE[20:]).kl)
    assert {row["kind"] for row in certified["certificates"]} == {"exact", "bound", "estimate"}
    assert "nats from retraining" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert result(cli, "verify", "m.avu", "--head", receipt["hash"])["entries"] == 2
    assert result(cli, "refit", "m.avu", "--retained", "rest.csv")["method"] == "retrain"
    assert [entry["method"] for entry in result(cli, "log", "m.avu")] == ["fit", "avu", "retrain"]
    assert len(result(cli, "predict", "m.avu", "rows.csv")) == 20
    for command in ("show", "log", "verify"):
        assert cli(command, "m.avu")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("forget m.avu rows.csv --tolerance 1e-12", 3, "past the tolerance"),
        ("forget m.avu rows.csv --tolerance nan", 2, "tolerance must"),
        ("forget m.avu rows.csv --method magic", 2, "unknown method"),
        ("forget m.avu data.csv", 2, "no rows"),
        ("forget m.avu absent.csv", 2, "cannot read"),
        ("forget data.csv rows.csv", 2, "not a model file"),
        ("certify m.avu --retained rest.csv", 2, "exactly the 300 rows"),
        ("verify m.avu --head abc", 3, "not the log's latest"),
        ("fit data.csv --target y --id customer --out data.csv", 2, "--force"),
        ("fit data.csv --target y --out m.avu", 2, "like an ID"),
    ],
)
def test_a_refusal_is_one_line_and_changes_nothing(cli, tmp_path, arguments, status, message):
    before = (tmp_path / "m.avu").read_bytes()
    found, out, err = cli(*arguments.split())
    assert (found, out) == (status, "") and message in err and err.count("\n") == 1
    assert (tmp_path / "m.avu").read_bytes() == before


def test_a_dry_run_changes_nothing(cli, tmp_path):
    before = (tmp_path / "m.avu").read_bytes()
    assert "Would erase 20 rows" in cli("forget", "m.avu", "rows.csv", "--dry-run")[1]
    assert (tmp_path / "m.avu").read_bytes() == before


def test_ones_own_network_can_be_named_at_fit_or_at_forget(cli, tmp_path):
    """An untrained network is the cubic step, which the shipped one is not."""
    (tmp_path / "run").mkdir()
    own = shipped_weights("logistic", "cubic")._replace(
        unlearner=Amortized.untrained("cubic", 16, 2, 0)
    )
    own.save(tmp_path / "run" / "weights.npz")
    shipped, cubic, named = (
        result(cli, "forget", "m.avu", "rows.csv", "--dry-run", *options)["kl_estimate"]
        for options in ([], ["--method", "cubic"], ["--unlearner", "run"])
    )
    result(
        cli,
        "fit",
        "data.csv",
        "--target",
        "y",
        "--id",
        "customer",
        "--out",
        "m.avu",
        "--unlearner",
        "run",
    )
    embedded = result(cli, "forget", "m.avu", "rows.csv")["kl_estimate"]
    assert shipped < cubic == pytest.approx(named) == pytest.approx(embedded)
    status, _, err = cli(
        "fit",
        "data.csv",
        "--target",
        "age",
        "--id",
        "customer",
        "--model",
        "linear",
        "--out",
        "n.avu",
        "--unlearner",
        "run",
    )
    assert status == 2 and "trained with model=logistic" in err


def test_an_id_that_looks_like_a_formula_stays_text(cli):
    TABLE[:2].assign(customer=["=1+1", 'a,"b"']).to_csv("new.csv", index=False)
    rows = list(csv.reader(io.StringIO(cli("predict", "m.avu", "new.csv")[1])))
    assert [row[0] for row in rows] == ["customer", "'=1+1", 'a,"b"']


def test_help_loads_no_jax_and_the_library_changes_no_setting(python, tmp_path):
    script = (
        "import os, sys; events = []; sys.addaudithook(lambda name, _: events.append(name));"
        "import avu.cli.main, avu; assert 'jax' not in sys.modules;"
        "import jax; before, environment = dict(jax.config.values), dict(os.environ);"
        "avu.load('m.avu').forget('rows.csv');"
        "assert all(jax.config.values[key] == value for key, value in before.items());"
        "assert not {'wandb', 'hydra', 'matplotlib'} & set(sys.modules);"
        "[getattr(avu, name) for name in avu.__all__]; assert environment == os.environ;"
        "assert not {'socket.connect', 'socket.getaddrinfo', 'socket.sendto'} & set(events)"
    )
    finished = python("-c", script, cwd=tmp_path)
    assert finished.returncode == 0, finished.stderr
