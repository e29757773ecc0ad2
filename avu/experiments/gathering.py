"""Many runs in one table: a sweep's, or the main table of every method on real data."""

import io
import json
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import t as student_t

from avu.config import Config
from avu.errors import AvuError, AvuWarning, InputError
from avu.experiments.jobs import evaluate_job, train_job
from avu.experiments.launch import composed
from avu.experiments.run_folder import RunFolder
from avu.experiments.settings import checked, instantiate
from avu.reports.datasets import load_dataset, two_class_tables
from avu.reports.tables import Cell, SweepLine, write_main_table
from avu.runtime.progress import progress_bar
from avu.tables.reading import read_table

_REPEATS = ("seed", "requests.seed")
_BOOKKEEPING = ("run_dir", "run", "tracking", "evaluation.cache_dir", "hydra")


def gather_sweep(folder: Path) -> list[SweepLine]:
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


def _lines(setting: str, reports: list[dict[str, Any] | None]) -> list[SweepLine]:
    finished = [report for report in reports if report]
    failed = len(reports) - len(finished)
    if not finished:
        return [
            SweepLine(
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
            SweepLine(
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


_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx")


def regenerate_results(
    folder: Path | None, targets: Mapping[str, str], seeds: int, overrides: list[str], out: Path
) -> list[Path]:
    """Each seed trains its own network, and draws its own requests. Training resumes."""
    if seeds < 1:
        raise InputError(f"the number of seeds must be at least 1, not {seeds}")
    base = checked(composed(["experiment=results", *overrides]), overrides)
    tables = _usable(folder or _default_tables(out / "tables"), targets, base)
    reports: dict[str, list[dict[str, Any] | None]] = {name: [] for name in tables}
    for seed in range(seeds):
        run, own = out / f"seed{seed}", [*overrides, f"seed={seed}", f"requests.seed={seed}"]
        config = composed(["experiment=results", *own]) | {"run_dir": str(run)}
        with redirect_stdout(io.StringIO()):
            train_job(config, run, own, evaluate=False)
        trained = RunFolder(run).read_settings()
        for name, data in progress_bar(f"seed {seed}", iterable=tables.items()):
            settings = trained | {"data": data, "run": str(run)}
            reports[name].append(_evaluated(settings, run / "evaluations" / name, own))
    methods, kinds = [*base.method, "avu", "retrain"], base.requests.kinds
    cells = [
        _main_cell(name, kind, method, reports[name], base.requests.count)
        for name in tables
        for kind in kinds
        for method in methods
    ]
    return write_main_table(cells, out)


def _default_tables(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name, table in two_class_tables().items():
        table.to_csv(folder / f"{name}.csv", index=False)
    return folder


def _usable(folder: Path, targets: Mapping[str, str], config: Config) -> dict[str, Any]:
    """Each table's `data` settings. Its target is its last column, unless another is named."""
    if not folder.is_dir():
        raise InputError(f"there is no folder {folder}")
    paths = sorted(path for path in folder.iterdir() if path.suffix.lower() in _SUFFIXES)
    stems = [path.stem for path in paths]
    if unknown := set(targets) - set(stems):
        raise InputError(f"a target is named for {unknown.pop()!r}, which is not in {folder}")
    tables, model = {}, instantiate(config.model)
    for path in paths:
        try:
            target = targets.get(path.stem) or config.data.target
            data = {"path": str(path), "target": target or list(read_table(path).columns)[-1]}
            load_dataset(settings := config.data.model_copy(update=data), model)
            tables[path.stem if stems.count(path.stem) == 1 else path.name] = settings.model_dump()
        except InputError as error:
            warnings.warn(f"left out {path.name}: {error}", AvuWarning, stacklevel=2)
    if not tables:
        raise InputError(f"{folder} has no table that the {model.name} model can fit")
    return tables


def _evaluated(config: dict[str, Any], folder: Path, overrides: list[str]) -> dict[str, Any] | None:
    try:
        with redirect_stdout(io.StringIO()):
            evaluate_job(config, folder, overrides)
    except AvuError as error:
        warnings.warn(f"every request on {folder.name} failed: {error}", AvuWarning, stacklevel=2)
        return None
    return json.loads(RunFolder(folder).report.read_text(encoding="utf-8"))


def _main_cell(
    table: str, kind: str, method: str, reports: Sequence[dict[str, Any] | None], count: int
) -> Cell:
    lost: dict[str, Any] = {"median": np.inf, "failed": count}
    rows = [report["methods"][method]["by_kind"][kind] if report else lost for report in reports]
    kls = seed_interval([row["median"] for row in rows])
    return Cell(table, kind, method, *kls, sum(row["failed"] for row in rows), count * len(rows))
