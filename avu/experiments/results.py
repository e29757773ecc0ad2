"""The main table: every method, on real tables, for each kind of request, over training seeds."""

import io
import json
import warnings
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from avu.errors import AvuError, AvuWarning, InputError
from avu.evaluation.datasets import load_dataset
from avu.evaluation.packaged import two_class_tables
from avu.experiments.gathering import seed_interval
from avu.experiments.jobs import evaluate_job, train_job
from avu.experiments.launch import composed, instantiate
from avu.experiments.run_folder import RunFolder
from avu.reports.main_table import Cell, write_main_table
from avu.tables.reading import read_table
from avu.values.progress import progress_bar

_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx")


def regenerate_results(
    folder: Path | None, targets: Mapping[str, str], seeds: int, overrides: list[str], out: Path
) -> list[Path]:
    """Each seed trains its own network, and draws its own requests. Training resumes."""
    if seeds < 1:
        raise InputError(f"the number of seeds must be at least 1, not {seeds}")
    base = composed(["experiment=results", *overrides])
    tables = _usable(folder or _default_tables(out / "tables"), targets, base)
    reports: dict[str, list[dict[str, Any] | None]] = {name: [] for name in tables}
    for seed in range(seeds):
        run, own = out / f"seed{seed}", [*overrides, f"seed={seed}", f"requests.seed={seed}"]
        config = composed(["experiment=results", *own]) | {"run_dir": str(run)}
        with redirect_stdout(io.StringIO()):
            train_job(config, run, own, instantiate, evaluate=False)
        for name, data in progress_bar(f"seed {seed}", iterable=tables.items()):
            settings = config | {"data": data, "run": str(run)}
            reports[name].append(_evaluated(settings, run / "evaluations" / name, own))
    methods, kinds = [*base["method"], "avu", "retrain"], base["requests"]["kinds"]
    cells = [
        _cell(name, kind, method, reports[name], base["requests"]["count"])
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


def _usable(folder: Path, targets: Mapping[str, str], config: Mapping[str, Any]) -> dict[str, Any]:
    """Each table's `data` settings. Its target is its last column, unless another is named."""
    if not folder.is_dir():
        raise InputError(f"there is no folder {folder}")
    paths = sorted(path for path in folder.iterdir() if path.suffix.lower() in _SUFFIXES)
    stems = [path.stem for path in paths]
    if unknown := set(targets) - set(stems):
        raise InputError(f"a target is named for {unknown.pop()!r}, which is not in {folder}")
    tables, model = {}, instantiate(config["model"])
    for path in paths:
        try:
            target = targets.get(path.stem) or config["data"]["target"]
            data = {"path": str(path), "target": target or list(read_table(path).columns)[-1]}
            load_dataset(data := config["data"] | data, model)
            tables[path.stem if stems.count(path.stem) == 1 else path.name] = data
        except InputError as error:
            warnings.warn(f"left out {path.name}: {error}", AvuWarning, stacklevel=2)
    if not tables:
        raise InputError(f"{folder} has no table that the {model.name} model can fit")
    return tables


def _evaluated(config: dict[str, Any], folder: Path, overrides: list[str]) -> dict[str, Any] | None:
    try:
        with redirect_stdout(io.StringIO()):
            evaluate_job(config, folder, overrides, instantiate)
    except AvuError as error:
        warnings.warn(f"every request on {folder.name} failed: {error}", AvuWarning, stacklevel=2)
        return None
    return json.loads(RunFolder(folder).report.read_text(encoding="utf-8"))


def _cell(
    table: str, kind: str, method: str, reports: Sequence[dict[str, Any] | None], count: int
) -> Cell:
    lost: dict[str, Any] = {"median": np.inf, "failed": count}
    rows = [report["methods"][method]["by_kind"][kind] if report else lost for report in reports]
    kls = seed_interval([row["median"] for row in rows])
    return Cell(table, kind, method, *kls, sum(row["failed"] for row in rows), count * len(rows))
