"""Hard requests for every kind of stored model, with the figures that judge the estimate."""

import argparse
from pathlib import Path

import pandas as pd
from tabulate import tabulate
from tqdm import tqdm

from benchmarks.hard_requests.measuring import figures, measured, simulated_trials
from benchmarks.hard_requests.models import SUBJECTS
from benchmarks.hard_requests.requests import PUBLIC, public_table, public_trials

_FORMATS = ("", ".0f", ".1%", ".1%", ".0f", ".0f", ".1f", ".1%")


def report(results: pd.DataFrame) -> None:
    for column in ("kind", "model"):
        lines = {name: figures(part) for name, part in results.groupby(column, sort=False)}
        table = pd.DataFrame(lines | {"all": figures(results)}).T
        print(tabulate(table, "keys", "github", floatfmt=_FORMATS), end="\n\n")
    print(f"{results['refused'].isna().sum()} more trials ended at a fit that did not converge")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", type=Path, help="the folder of public tables")
    parser.add_argument("--only", nargs="*", help="names of models or of public tables")
    parser.add_argument("--rounds", type=float, default=4, help="each is about 700 requests")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="a CSV file for every request's result")
    options, parts = parser.parse_args(), []
    for name in tqdm(options.only or [*SUBJECTS, *(PUBLIC if options.suite else ())], disable=None):
        if name in SUBJECTS:
            trials = simulated_trials(name, options.rounds, options.seed)
            parts.append(measured(name, SUBJECTS[name].options, trials))
        else:
            trials = public_trials(public_table(options.suite, name))
            parts.append(measured(name, PUBLIC[name][1], trials))
    results = pd.concat(parts)
    if options.out:
        results.to_csv(options.out, index=False)
    report(results)


if __name__ == "__main__":
    main()
