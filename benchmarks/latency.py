"""The time of `fit`, and of a 32-row `forget`, on simulated tables with 16 parameters."""

import time

import numpy as np
import pandas as pd

import avu


def main() -> None:
    rng = np.random.default_rng(0)
    for n in (10_000, 1_000_000):
        x = rng.normal(size=(n, 15))
        labels = x @ np.linspace(-0.5, 0.5, 15) + rng.logistic(size=n) > 0
        table = pd.DataFrame(x).add_prefix("x").assign(y=labels, id=np.arange(n))
        start = time.perf_counter()
        model = avu.fit(table, "y", "id")
        fitting, times = time.perf_counter() - start, []
        for rows in [table[32 * i : 32 * (i + 1)] for i in range(30)]:
            start = time.perf_counter()
            model.forget(rows)
            times.append(time.perf_counter() - start)
        print(
            f"{n} rows: fit {fitting:.1f} s, first request {times[0]:.1f} s, "
            f"median {1000 * np.median(times):.1f} ms"
        )


if __name__ == "__main__":
    main()
