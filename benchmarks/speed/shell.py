"""Whole commands, from the shell."""

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.speed.measuring import Results, medians, simulated, timed

_ROUNDS = 7


def measure(results: Results) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, table = Path(name), simulated(10_000, 16)
        environment = {**os.environ, "XDG_CACHE_HOME": name}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)

        def python(*arguments: str) -> None:
            command = [sys.executable, *arguments]
            subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)

        table.to_csv(folder / "data.csv", index=False)
        files = [f"{i}.csv" for i in range(_ROUNDS + 1)]
        for i, file in enumerate(files):
            table[32 * i : 32 * (i + 1)].to_csv(folder / file, index=False)
        python("-m", "avu", "fit", "data.csv", "--target", "y", "--id", "id", "--out", "m.avu")

        def forget() -> None:
            python("-m", "avu", "forget", "m.avu", files.pop())

        first = timed(forget)[1]
        commands = {
            "import jax, pandas": functools.partial(python, "-c", "import jax, pandas"),
            "avu --help": functools.partial(python, "-m", "avu", "--help"),
            "avu forget, repeated": forget,
        }
        times = medians(commands, _ROUNDS, 1) | {"avu forget, the first time": first}
    bare = next(iter(times.values()))
    rows = [[command, seconds, seconds / bare] for command, seconds in times.items()]
    results.table(("command", "seconds", "times the imports"), rows)
