"""What a released manual shows must keep working. Everything else is free to change."""

import json
import re
import shlex

import pytest

from avu.research.experiments.launch import composed, config_folder
from avu.research.experiments.settings import checked
from tests.conftest import ROOT
from tests.fixtures.record_manual import flags, settings, signatures


@pytest.fixture(params=sorted(ROOT.glob("tests/fixtures/manual-*.json")), ids=lambda p: p.stem)
def manual(request):
    return json.loads(request.param.read_text())


def test_the_names_and_arguments_that_a_manual_shows_are_there(manual):
    now = signatures()
    assert not manual["python"].keys() - now.keys()
    for name, shown in manual["python"].items():
        assert [parameter for parameter in now[name] if parameter in shown] == shown, name


def test_the_flags_and_settings_that_a_manual_shows_are_there(manual):
    assert not set(manual["flags"]) - set(flags())
    assert not set(manual["settings"]) - set(settings(composed, config_folder()))
    for choice in (each for each in manual["settings"] if each.startswith("model=")):
        assert composed([choice, *["model.fn=x"] * ("numpyro" in choice)])["model"]["_target_"]


def test_the_training_commands_of_a_manual_are_accepted(manual, monkeypatch):
    """Other tests run each preset, and the commands that need the reader's own files."""
    monkeypatch.chdir(ROOT)
    for command in manual["commands"]:
        if not re.search(r"--config-dir|stretch\.py", command):
            given = (w for w in shlex.split(command) if "=" in w and not w.startswith("hydra"))
            first = [word if "[" in word else word.split(",")[0] for word in given]
            checked(composed(first), first)  # it raises on an unknown key or a bad value
