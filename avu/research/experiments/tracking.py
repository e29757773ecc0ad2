"""The one module that knows wandb. The run folder, not wandb, is the record."""

import inspect
import netrc
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from avu.core.devices import is_main_process
from avu.core.errors import InputError
from avu.reports.report import Report, headline
from avu.research.config import Config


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
        """Logs each method's median, and tables of the methods and the certificates."""
        import wandb

        for name, row in report["methods"].items():
            quantity, median = headline(row)
            self.run.summary[f"{name}/{quantity}_median"] = median
            if "kl_to_exact" in row:
                self.run.summary[f"{name}/kl_to_exact"] = row["kl_to_exact"]
        methods = [{"method": name, **row} for name, row in report["methods"].items()]
        tables = {"methods": methods, "certificates": list(map(vars, report["certificates"]))}
        for name, rows in tables.items():
            if rows:
                columns = [k for k, v in rows[0].items() if not isinstance(v, dict | list | tuple)]
                data = [[row.get(key) for key in columns] for row in rows]
                self.run.log({name: wandb.Table([*columns], data, allow_mixed_types=True)})


@contextmanager
def track(config: Config, folder: Path, job_type: str) -> Iterator[Tracker]:
    """Opens one wandb run for one job, also in a sweep.

    Args:
        config: The job's settings. Its `tracking` section goes to `wandb.init`.
        folder: Where wandb keeps its files.
        job_type: "train" or "evaluate".
    """
    settings = config.tracking.model_dump()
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


def _has_credentials() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    try:
        hosts = netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False
    return any("wandb" in host or host in os.environ.get("WANDB_BASE_URL", "") for host in hosts)
