"""What the noise that masks erased rows costs in accuracy, for a logistic model of 11 parameters.

Each line has the median and the worst KL to a refit, over several tables.
"""

import argparse
import warnings

import numpy as np
import pandas as pd
from tabulate import tabulate

import avu
from benchmarks.accuracy import kl
from benchmarks.reconstruction import without_noise


def simulated(n_rows: int, seed: int) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n_rows, 10))
    y = x @ rng.normal(size=10) / 2 + rng.logistic(size=n_rows) > 0
    return pd.DataFrame(x).add_prefix("x").assign(id=range(n_rows), y=y * 1)


def measure(table: pd.DataFrame) -> dict[str, float]:
    fitted, tenth = avu.fit(table, "y", "id"), len(table) // 10
    refits = {count: avu.fit(table[count:], "y", "id").posterior for count in (1, tenth)}

    def after(stops: list[int], method: str = "avu") -> float:
        model = fitted.copy()
        for start, stop in zip([0, *stops], stops, strict=False):
            model.forget(table[start:stop], method, np.inf)
        return kl(model.posterior, refits[stops[-1]])

    requests = {
        "one row": [1],
        "one row, and then the rest of a tenth": [1, tenth],
        "a tenth, singly": list(range(1, tenth + 1)),
    }
    found = {name: after(stops) for name, stops in requests.items()}
    with without_noise():
        found |= {f"{name}, without noise": after(stops) for name, stops in requests.items()}
        return found | {"a tenth, by one Newton step": after([tenth], "newton")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=900)
    parser.add_argument("--tables", type=int, default=12)
    options = parser.parse_args()
    warnings.simplefilter("ignore", avu.AvuWarning)
    results = pd.DataFrame(measure(simulated(options.rows, seed)) for seed in range(options.tables))
    print(tabulate(results.agg(["median", "max"]).T, "keys", "github", floatfmt=".1e"))


if __name__ == "__main__":
    main()
