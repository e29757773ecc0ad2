import gc
import os
import random
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parents[1]

# Workers and child processes inherit this, so each program is compiled once for the whole run.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="avu-tests-")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _cache.name
# The tests are small, so compiling takes longer than running.
_flags = [
    "backend_optimization_level=0",
    "llvm_disable_expensive_passes=true",
    "cpu_parallel_codegen_split_count=1",
]
if version("jax").startswith("0.9."):  # XLA aborts on a flag that it has dropped
    _flags.append("cpu_use_fusion_emitters=false")
os.environ.update(
    JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
    OPENBLAS_NUM_THREADS="1",
    TF_CPP_MIN_LOG_LEVEL="3",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
    XLA_FLAGS=" ".join(f"--xla_{flag}" for flag in _flags),
)
gc.set_threshold(200_000)  # tracing makes millions of objects, and each collection visits them all


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_code():
    """Each compiled kernel takes memory maps, and Linux ends a process that has about 65,000."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 35_000:
        sys.modules["jax"].clear_caches()
        gc.collect()


@pytest.fixture(autouse=True)
def _seeded_secrets(request, monkeypatch):
    """A model's secret noise is the same on every run of a test, so that a failure repeats."""
    from avu.core import noise

    rng = random.Random(request.node.nodeid)
    monkeypatch.setattr(noise, "secrets", SimpleNamespace(token_bytes=rng.randbytes))


@pytest.fixture
def unmasked():
    """For tests of the update itself, which the noise that hides erased rows would blur."""
    from benchmarks.reconstruction import without_noise

    with without_noise():
        yield


@pytest.fixture(scope="module")
def float64():
    """For tests of private functions. The public ones must set their own precision."""
    from avu.core.compilation import double_precision

    with double_precision():
        yield


@pytest.fixture(scope="session")
def python():
    def run(*arguments, cwd, timeout=400):
        command = [sys.executable, *map(str, arguments)]
        environment = {**os.environ, "WANDB_DATA_DIR": str(cwd), "WANDB_CACHE_DIR": str(cwd)}
        return subprocess.run(
            command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=timeout
        )

    return run


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run `avu ...` in this process, and return its status and both streams."""
    from avu.cli.main import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["avu", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code or 0, *capsys.readouterr()

    return run
