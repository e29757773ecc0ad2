"""The one module that knows Hydra. It hands plain dictionaries to the jobs."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, InstantiationException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from avu.errors import AvuError, InputError

Config = dict[str, Any]


def config_folder() -> Path:
    package = Path(__file__).resolve().parents[1]
    return package / "conf" if (package / "conf").is_dir() else package.parent / "conf"


def launch(command: str) -> None:
    """Run `train` or `evaluate` on `sys.argv`. Bad input ends with one line and status 2."""
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra raise, where it would print a traceback
    job = {"train": _train, "evaluate": _evaluate}[command]

    def run(config: DictConfig) -> None:
        # A sweep goes on after a failed job, and Hydra raises its error at the end.
        alone = HydraConfig.get().mode == RunMode.RUN
        with _exiting_on_bad_input() if alone else nullcontext():
            job(config)

    with _exiting_on_bad_input():
        hydra.main(str(config_folder()), command, version_base="1.3")(run)()


@contextmanager
def _exiting_on_bad_input() -> Iterator[None]:
    try:
        yield
    except (AvuError, HydraException, OmegaConfBaseException, OSError) as error:
        print(f"error: {_one_line(error)}", file=sys.stderr)
        raise SystemExit(2) from error


def instantiate(node: Config) -> Any:
    try:
        return hydra.utils.instantiate(node)
    except InstantiationException as error:
        if isinstance(error.__cause__, AvuError):
            raise error.__cause__ from None
        raise


def _train(config: DictConfig) -> None:
    from avu.experiments.jobs import train_job

    runtime = HydraConfig.get()
    train_job(
        _plain(config), Path(runtime.runtime.output_dir), list(runtime.overrides.task), instantiate
    )


def _evaluate(config: DictConfig) -> None:
    from avu.experiments.jobs import evaluate_job
    from avu.experiments.run_folder import RunFolder

    runtime = HydraConfig.get()
    overrides = list(runtime.overrides.task)
    settings = OmegaConf.create(RunFolder(Path(config.run)).read_config())
    for override in overrides:
        key = override.split("=")[0].lstrip("+~")
        if not key.startswith("hydra"):
            OmegaConf.update(
                settings, key, OmegaConf.select(config, key), merge=False, force_add=True
            )
    output = Path(runtime.runtime.output_dir)
    if runtime.mode == RunMode.RUN and output.resolve() == Path(config.run).resolve():
        raise InputError("run_dir must differ from run, or the run's own report would be lost")
    evaluate_job(_plain(settings), output, [*settings.overrides, *overrides], instantiate)


def _plain(config: DictConfig) -> Any:
    return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)


def _one_line(error: BaseException) -> str:
    if getattr(error, "options", None) and (missing := getattr(error, "missing_cfg_file", None)):
        group, _, name = missing.rpartition("/")
        return f"unknown {group} {name!r}; choose from {', '.join(error.options)}"  # type: ignore[attr-defined]
    lines = str(error).strip().splitlines() or [type(error).__name__]
    if lines[0].startswith("Could not override"):
        return f"{lines[0]} There is no such key; check its spelling"
    return " ".join(lines[:2]) if lines[0].startswith("Error in call") else lines[0]
