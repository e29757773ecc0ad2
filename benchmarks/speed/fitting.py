"""`fit` on a Parquet file with 16 parameters, stage by stage."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet

import avu
from avu.core.compilation import double_precision
from avu.statistics.estimate import FIT_ERROR
from avu.store.draws import Sampling
from avu.store.fitting import prepare
from avu.store.gaussian import GaussianSnapshot
from avu.store.settings import Settings
from avu.tables.inference import Roles
from avu.tables.reading import read_parts
from benchmarks.speed import solvers
from benchmarks.speed.measuring import Results, design, in_own_process, simulated, timed

_MILLION = 1_000_000


def measure(results: Results) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for millions in (1, 5, 10):
            path = Path(folder) / "table.parquet"
            parts = (pyarrow.table(simulated(_MILLION, 16, seed)) for seed in range(millions))
            with pyarrow.parquet.ParquetWriter(
                path, pyarrow.table(simulated(1, 16)).schema
            ) as file:
                for part in parts:
                    file.write_table(part)
            stages, peak = in_own_process(_stages, path, millions == 1)
            rows.append([millions * _MILLION, *stages[:3], sum(stages[:3]) / millions, peak])
            if millions == 1:
                again = stages[3]
        whole, peak = in_own_process(_public, path)
    headers = ("rows", "checking (s)", "indexing (s)", "fitting (s)", "seconds a million", "GB")
    results.table(headers, rows)
    results.say(f"The public fit and save of ten million rows: {whole:.0f} s and {peak:.2f} GB.")
    x, y = design(simulated(_MILLION, 16))
    solver, work, _ = solvers.scikit_learn(x, y, None, 0.15 * _MILLION * np.eye(16), FIT_ERROR)
    cold = float(np.median([timed(work)[1] for _ in range(5)]))
    results.say(
        f"Once compiled, fitting a million rows takes {again:.2f} s: {again / cold:.1f} times "
        f"scikit-learn's cold {solver} fit of {cold:.2f} s."
    )


@double_precision()
def _stages(path: Path, twice: bool) -> list[float]:
    """The last stage includes T(D), and reading the file again."""
    parts, roles = read_parts(path), Roles("y", "id")
    settings = Settings.of_new_fit("logistic", 1.0, None, True, "auto")
    prepared, checking = timed(lambda: [prepare(parts, roles, "logistic", settings)])
    _, indexing = timed(lambda: prepared[0].indexed(b"key"))
    frame, _, raw = prepared[0]
    fits = [
        timed(lambda: GaussianSnapshot.fitted(frame, raw, Sampling()))[1] for _ in range(1 + twice)
    ]
    return [checking, indexing, *fits]


def _public(path: Path) -> float:
    return timed(lambda: avu.fit(path, "y", "id").save(path.with_suffix(".avu")))[1]
