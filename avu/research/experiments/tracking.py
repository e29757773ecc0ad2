"""The one module that knows wandb. The run folder, not wandb, is the record."""

import inspect
import io
import netrc
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from avu.core.devices import is_main_process
from avu.core.errors import InputError
from avu.reports.plots import report_plots
from avu.reports.report import Report, headline
from avu.research.config import Config
from avu.research.experiments.settings import override_key, under

_SUMMARISED = "kl_to_exact", "klom", "u_lira", "predictive_kl", "seconds"
_NOT_IN_A_NAME = "run", "run_dir", "tracking", "hydra", "evaluation.cache_dir"


@dataclass(frozen=True)
class Tracker:
    """Sends a job's results to its wandb run."""

    run: Any

    def log_metrics(self, metrics: Mapping[str, float]) -> None:
        """Logs one round of training, at its `step`."""
        self.run.log(dict(metrics), step=int(metrics["step"]))

    def log_weights(self, *paths: Path) -> None:
        """Logs files of weights as one artifact."""
        import wandb

        artifact = wandb.Artifact("weights", type="model")
        for path in paths:
            artifact.add_file(str(path))
        self.run.log_artifact(artifact)

    def log_report(self, report: Report) -> None:
        """Logs each method's main figures, and the report's tables and plots."""
        import wandb
        from PIL import Image

        if self.run.disabled:
            return
        for name, row in report["methods"].items():
            quantity, median = headline(row)
            figures = {key: own for key, own in row.items() if key in _SUMMARISED}
            for key, value in ({f"{quantity}_median": median} | figures).items():
                self.run.summary[f"{name}/{key}"] = value
        methods = [{"method": name, **row} for name, row in report["methods"].items()]
        tables = {"methods": methods, "certificates": list(map(vars, report["certificates"]))}
        logged: dict[str, Any] = {}
        for name, rows in tables.items():
            if rows:
                columns = [k for k, v in rows[0].items() if not isinstance(v, dict | list | tuple)]
                data = [[row.get(key) for key in columns] for row in rows]
                logged[name] = wandb.Table([*columns], data, allow_mixed_types=True)
        for table in report["findings"].tables if "findings" in report else ():
            # wandb needs distinct headings, and the report repeats some under different leaders.
            headers = [
                own + " " * table.headers[:i].count(own) for i, own in enumerate(table.headers)
            ]
            cells = [list(row) for row in table.rows]
            logged[f"tables/{_key(table.caption)}"] = wandb.Table(
                [*headers], cells, allow_mixed_types=True
            )
        for caption, file in report_plots(report, "png").items():
            logged[f"plots/{_key(caption)}"] = wandb.Image(
                Image.open(io.BytesIO(file)), caption=caption
            )
        self.run.log(logged)


def _key(caption: str) -> str:
    """wandb makes a file's name from a key."""
    return "_".join(re.findall(r"[a-z0-9]+", caption.lower()))[:80]


@contextmanager
def track(config: Config, folder: Path, job_type: str, overrides: list[str]) -> Iterator[Tracker]:
    """Opens one wandb run for one job, also in a sweep.

    Args:
        config: The job's settings. Its `tracking` section goes to `wandb.init`.
        folder: Where wandb keeps its files.
        job_type: "train" or "evaluate".
        overrides: The job's own command line. It names the run, and a sweep's folder names its
            group, unless `tracking` has a name or a group.
    """
    settings = config.tracking.model_dump()
    settings |= {
        key: own for key, own in _names(folder, overrides).items() if not settings.get(key)
    }
    if not is_main_process():
        settings["mode"] = "disabled"
    if settings["mode"] == "online" and not _has_credentials():
        raise InputError(
            "tracking.mode=online needs a login; run `wandb login`, or set WANDB_API_KEY"
        )
    # wandb reads these on import, and reports errors over the network unless told not to.
    os.environ["WANDB_MODE"] = settings["mode"]
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    import wandb

    if unknown := set(settings) - set(inspect.signature(wandb.init).parameters):
        raise InputError(f"there is no setting tracking.{unknown.pop()}, here or in wandb.init")
    offline = settings["mode"] != "online"
    quiet = wandb.Settings(
        silent=offline, console="off", x_disable_stats=offline, x_disable_meta=offline
    )
    settings |= {"dir": folder, "job_type": job_type, "config": config.model_dump()}
    with wandb.init(**settings, reinit="create_new", settings=quiet) as run:
        yield Tracker(run)


def _names(folder: Path, overrides: list[str]) -> dict[str, str | None]:
    """A job of a sweep is named after what the sweep varies."""
    folder, group = folder.resolve(), None
    if folder.name.isdigit() and (record := folder.parent / "multirun.yaml").exists():
        fixed = yaml.safe_load(record.read_bytes())["hydra"]["overrides"]["task"]
        overrides, group = [own for own in overrides if own not in fixed], folder.parent.name
    said = [own.lstrip("+") for own in overrides if not under(override_key(own), _NOT_IN_A_NAME)]
    return {"name": " ".join(said)[:128] or folder.name, "group": group}


def _has_credentials() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    try:
        hosts = netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False
    return any("wandb" in host or host in os.environ.get("WANDB_BASE_URL", "") for host in hosts)
