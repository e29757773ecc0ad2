"""Hydra's command line and sweeps. The jobs get plain dictionaries."""

import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from avu.core.errors import AvuError, InputError, reworded
from avu.core.user_code import bundled, install_hint
from avu.migrations.run_folder import upgraded_command

# What must happen when `launch` ends. Hydra skips `on_multirun_end` if any job has failed.
_AT_THE_END = ExitStack()

# A file in conf/ would hide a user's own of the same name, such as the conf/model/probit.yaml of
# docs/extending.md. Hydra looks in its store last.
for _name in ("probit", "negative_binomial", "gamma", "student_t", "ordinal"):
    _node = {"_target_": _name, **({"degrees": 4.0} if _name == "student_t" else {})}
    ConfigStore.instance().store(_name, _node, group="model")


class AblationTable(Callback):
    """Ends a sweep with its tables, whether or not every job worked."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        """Arranges for the tables to be written when the command ends."""
        _AT_THE_END.callback(self._write, Path(config.hydra.sweep.dir))

    def _write(self, folder: Path) -> None:
        from avu.reports.tables import write_ablation_table, write_sweep_table
        from avu.research.experiments.gathering import gather_sweep

        if any(folder.glob("*/config.yaml")):  # else no job began, and Hydra says why
            write_sweep_table(lines := gather_sweep(folder), folder)
            table = write_ablation_table(lines, folder)
            print(f"\nTables: {folder / 'ablation.md'}, .csv and .tex\n\n{table}")


# It is registered here so that no file in conf/ has to know this module's name.
ConfigStore.instance().store(
    "ablation_table", {"table": {"_target_": f"{__name__}.AblationTable"}}, group="hydra/callbacks"
)


def config_folder() -> Path:
    """Returns the folder of Hydra's config groups."""
    return bundled("conf")


def launch(command: str) -> None:
    """Runs `train` or `evaluate` on `sys.argv`. Bad input ends with one line and status 2."""
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra raise, where it would print a traceback
    job = {"train": _train, "evaluate": _evaluate}[command]

    def run(config: DictConfig) -> None:
        # A sweep goes on after a failed job, and Hydra raises its error at the end.
        alone = HydraConfig.get().mode == RunMode.RUN
        with _exiting_on_bad_input() if alone else nullcontext():
            job(config)

    sys.argv[1:] = _forced(sys.argv[1:])
    if command == "evaluate":  # only the saved run knows these keys, and it checks them
        sys.argv[1:] = [re.sub(r"^(?=(recipe\.|seed=))", "++", each) for each in sys.argv[1:]]
    sys.path.append(str(Path.cwd()))  # so that a _target_ can name a module there
    with _exiting_on_bad_input(), _AT_THE_END:
        hydra.main(str(config_folder()), command, version_base="1.3")(run)()


def composed(overrides: list[str]) -> dict[str, Any]:
    """Returns the settings that `train` would run with, given these Hydra overrides."""
    try:
        with hydra.initialize_config_dir(str(config_folder()), version_base="1.3"):
            return _plain(hydra.compose("train", [*_forced(overrides), "run_dir=."]))
    except (HydraException, OmegaConfBaseException) as error:
        raise InputError(_one_line(error)) from error


def _forced(overrides: list[str]) -> list[str]:
    """+group._target_ replaces the built-in part, where Hydra would refuse to add a second."""
    return [re.sub(r"^\+(?=\w+\._target_=)", "++", each) for each in upgraded_command(overrides)]


@contextmanager
def _exiting_on_bad_input() -> Iterator[None]:
    try:
        yield
    except (AvuError, HydraException, OmegaConfBaseException, OSError) as error:
        print(f"error: {_one_line(error)}", file=sys.stderr)
        raise SystemExit(2) from error


@contextmanager
def _own_folder(output: str) -> Iterator[Path]:
    """Of several hosts, only the first keeps what it writes."""
    from avu.core.devices import is_main_process, join_hosts

    join_hosts()
    if is_main_process():
        yield Path(output)
        return
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(None):
        yield Path(scratch)


def _train(config: DictConfig) -> None:
    from avu.research.experiments.jobs import train_job

    runtime = HydraConfig.get()
    with _own_folder(runtime.runtime.output_dir) as folder:
        train_job(_plain(config), folder, list(runtime.overrides.task))


def _evaluate(config: DictConfig) -> None:
    from avu.research.config import PLUG_INS
    from avu.research.experiments.jobs import evaluate_job
    from avu.research.experiments.run_folder import RunFolder
    from avu.research.experiments.settings import override_key

    runtime = HydraConfig.get()
    overrides = list(runtime.overrides.task)
    run = RunFolder(Path(config.run))
    settings = OmegaConf.create(run.read_settings())
    for key in map(override_key, overrides):
        if key.partition(".")[0] in (*PLUG_INS, "family", "training"):
            raise InputError(f"{key} was fixed when the run was trained, so it would do nothing")
        if not key.startswith("hydra"):
            value = OmegaConf.select(config, key)
            OmegaConf.update(settings, key, value, merge=False, force_add=True)
    output = Path(runtime.runtime.output_dir)
    if runtime.mode == RunMode.RUN and output.resolve() == Path(config.run).resolve():
        raise InputError("run_dir must differ from run, or the run's own report would be lost")
    with _own_folder(str(output)) as folder:
        evaluate_job(_plain(settings), folder, [*run.read_config()["overrides"], *overrides])


def _plain(config: DictConfig) -> Any:
    return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)


def _one_line(error: BaseException) -> str:
    if getattr(error, "options", None) and (missing := getattr(error, "missing_cfg_file", None)):
        group, _, name = missing.rpartition("/")
        choices = ", ".join(error.options)  # type: ignore[attr-defined]
        if group == "hydra/launcher":
            choices += f". joblib and submitit need the sweeps extra; {install_hint('sweeps')}"
        return f"unknown {group} {name!r}; choose from {choices}"
    lines = reworded(error, _as_override).strip().splitlines() or [type(error).__name__]
    if lines[0].startswith("Could not override"):
        return f"{lines[0]} There is no such key; check its spelling"
    return " ".join(lines[:2]) if lines[0].startswith("Error in call") else lines[0]


def _as_override(flag: str, value: str | None) -> str | None:
    """The messages about tables name the flags of `avu fit`."""
    key = f"data.{flag}" if flag in ("missing", "categorical", "features", "id") else None
    return f"{key or flag}={value}" if value else key
