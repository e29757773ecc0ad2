"""The default run, from a cold start."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from benchmarks.speed.measuring import Results

TRAIN = Path(__file__).parents[2] / "train.py"


def measure(results: Results) -> None:
    with tempfile.TemporaryDirectory() as name:
        run, start, rounds = Path(name) / "run", time.perf_counter(), list[float]()
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen([sys.executable, TRAIN, f"run_dir={run}"], cwd=name, **quiet) as job:
            while job.poll() is None:
                time.sleep(0.05)
                metrics = run / "metrics.jsonl"
                if metrics.exists() and metrics.read_text().count("\n") > len(rounds):
                    rounds.append(time.perf_counter() - start)
        whole = time.perf_counter() - start
        config = yaml.safe_load((run / "config.yaml").read_text())
        methods = json.loads((run / "report.json").read_text())["methods"]
    per_step = sum(shape["batch"] for shape in config["tasks"]["shapes"].values())
    # The first round compiles, and the last has no next one to prepare.
    tasks = per_step * config["training"]["steps_per_round"] * (len(rounds) - 2)
    results.training_seconds = rounds[-1]
    results.say(
        f"The default run takes {whole:.0f} s, of which training takes {rounds[-1]:.0f} s, at "
        f"{tasks / (rounds[-2] - rounds[0]):.0f} tasks a second once compiled. "
        f"Its median KL is {methods['avu']['kl_median']:.3g}."
    )
