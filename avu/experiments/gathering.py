"""Collecting the runs under a folder, seed by seed."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import t as student_t

from avu.errors import InputError
from avu.experiments.run_folder import RunFolder
from avu.reports.sweep_table import Line

_REPEATS = ("seed", "requests.seed")
_BOOKKEEPING = ("run_dir", "run", "tracking", "evaluation.cache_dir", "hydra")


def gather_sweep(folder: Path) -> list[Line]:
    """Runs that differ only in their seeds form one setting. A run without a report has failed."""
    runs = [
        RunFolder(config.parent)
        for config in sorted(folder.rglob("config.yaml"))
        if "wandb" not in config.relative_to(folder).parts
    ]
    if not runs:
        raise InputError(f"there are no runs under {folder}")
    labels = [_overrides(run) for run in runs]
    shared = set.intersection(*map(set, labels))
    settings = defaultdict(list)
    for run, label in zip(runs, labels, strict=True):
        settings[" ".join(item for item in label if item not in shared) or "all runs"].append(
            _report(run)
        )
    return [line for setting, reports in settings.items() for line in _lines(setting, reports)]


def _overrides(run: RunFolder) -> list[str]:
    def varies(key: str) -> bool:
        return key not in _REPEATS and not any(
            key == name or key.startswith((f"{name}.", f"{name}/")) for name in _BOOKKEEPING
        )

    return sorted(
        item for item in run.read_config()["overrides"] if varies(item.split("=")[0].lstrip("+~"))
    )


def _report(run: RunFolder) -> dict[str, Any] | None:
    try:
        return json.loads(run.report.read_text(encoding="utf-8"))
    except (FileNotFoundError, ValueError):
        return None


def _lines(setting: str, reports: list[dict[str, Any] | None]) -> list[Line]:
    finished = [report for report in reports if report]
    failed = len(reports) - len(finished)
    if not finished:
        return [
            Line(
                setting, "all", np.inf, np.nan, np.nan, len(reports), failed, 0, np.inf, None, None
            )
        ]
    lines, first = [], finished[0].get("setting", {})
    for method, example in finished[0]["methods"].items():
        rows = [report["methods"][method] for report in finished]
        # A failed job counts as infinite, so that no average is over the lucky seeds alone.
        kls = seed_interval([row["kl_median"] for row in rows] + [np.inf] * failed)
        marginal = seed_interval(
            [row.get("marginal", {"median": row["kl_median"]})["median"] for row in rows]
            + [np.inf] * failed
        )[0]
        rung = (
            (first["statistic"], first["statistic_size"])
            if example.get("within_statistic")
            else (None, None)
        )
        lines.append(
            Line(
                setting,
                method,
                *kls,
                len(reports),
                failed,
                sum(row["failed"] for row in rows),
                marginal,
                *rung,
            )
        )
    return lines


def seed_interval(kls: list[Any]) -> tuple[float, float, float]:
    """The geometric mean, with Student's 95% interval on the log scale."""
    logs = np.log(np.maximum(list(map(float, kls)), 1e-300))
    reach = np.nan
    if len(logs) > 1 and np.isfinite(logs).all():
        reach = student_t.ppf(0.975, len(logs) - 1) * logs.std(ddof=1) / np.sqrt(len(logs))
    centre, lower, upper = np.exp(logs.mean() + np.array([0, -reach, reach])).tolist()
    return centre, lower, upper
