"""Messages, file ownership, a missing home folder, and code that is edited between runs."""

import os
import re
import stat

import numpy as np
import pytest

import avu
from avu.core.archive import write_archive
from avu.core.errors import as_written
from avu.research.experiments.launch import _one_line, composed
from avu.research.experiments.run_folder import RunFolder
from avu.research.experiments.settings import checked
from avu.research.training.loop import TrainState

LIKELIHOOD = """
import avu
from shapes import bend

WIDTH = 1.0

def helper(gap):
    return bend(gap / WIDTH) / 2

def unused():
    return 3

class Mine(avu.Likelihood):
    name = "mine"

    def loss(self, y, predictor):
        return helper(y - predictor) + 4  # a comment
"""


@pytest.mark.parametrize("text", ["a --id b", "--force", "no --missing drop"])
def test_only_avus_own_flags_are_reworded(text, tmp_path):
    with pytest.raises(avu.InputError) as refusal:
        avu.fit({text: [1.0, np.nan], "y": [0, 1]}, "y")
    forms = str(refusal.value), as_written(refusal.value), _one_line(refusal.value)
    for message, advice in zip(
        forms, ("missing='drop'", "--missing drop", "data.missing=drop"), strict=True
    ):
        assert repr(text) in message and f"fit with {advice}," in message
    with pytest.raises(avu.InputError, match=re.escape(f"{tmp_path / text} ")):
        avu.load(tmp_path / text)


@pytest.mark.skipif(os.name != "posix" or os.geteuid(), reason="only root can give a file away")
def test_saving_keeps_the_owner_and_group_or_says_that_it_cannot(tmp_path, monkeypatch):
    def saved():
        write_archive(path, "model", 1, {}, {})
        return path.stat().st_uid, path.stat().st_gid, stat.S_IMODE(path.stat().st_mode)

    def refuse(*_):
        raise PermissionError

    (path := tmp_path / "m.avu").touch()
    path.chmod(0o640)
    os.chown(path, 1234, 4321)
    assert saved() == (1234, 4321, 0o640)
    monkeypatch.setattr(os, "chown", refuse)
    with pytest.warns(avu.AvuWarning, match="belonged to 1234:4321"):
        assert saved() == (0, os.getegid(), 0o600)


@pytest.mark.skipif(os.name != "posix", reason="it hides the table of users")
def test_the_command_line_needs_no_home_folder(python, tmp_path):
    script = """
import os, pwd, sys
for name in ("HOME", "XDG_CACHE_HOME", "JAX_COMPILATION_CACHE_DIR"):
    os.environ.pop(name, None)
pwd.getpwuid = {}.__getitem__
from avu.cli.main import main
sys.argv = ["avu", "--version"]
try:
    main()
finally:
    import arviz_base
    assert "JAX_COMPILATION_CACHE_DIR" not in os.environ
"""
    result = python("-c", script, cwd=tmp_path)
    assert (result.returncode, list(tmp_path.iterdir())) == (0, []), result.stderr


@pytest.mark.parametrize(
    ("old", "new", "resumes"),
    [
        ("+ 4", "+ 5", False),
        ("/ 2", "/ 3", False),
        ("= 1.0", "= 2.0", False),
        ("**2", "**4", False),
        ("return 3", "return 4", True),
        ("a comment", "another", True),
    ],
)
@pytest.mark.parametrize("setting", ["model._target_={}:Mine", "model=numpyro model.fn={}:Mine"])
def test_a_checkpoint_resumes_only_with_the_same_likelihood(setting, old, new, resumes, tmp_path):
    files = {"mine.py": LIKELIHOOD, "shapes.py": "def bend(x):\n    return x**2\n"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    config = checked(composed(setting.format(tmp_path / "mine.py").split()))
    folder, state = RunFolder(tmp_path), TrainState({"w": np.ones(1)}, {}, np.array(3), np.array(0))
    folder.save_checkpoint(state, config)
    for name, text in files.items():
        (tmp_path / name).write_text(text.replace(old, new))
    if not resumes:
        with pytest.raises(avu.InputError, match="other settings or code"):
            folder.load_checkpoint(state, config)
        return
    assert folder.load_checkpoint(state, config).step == 3
