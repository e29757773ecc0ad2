"""KL to retraining with the shipped weights, through the public interface.

Each request erases 10% of a table: uniformly, by class or by region. With --stream, `avu`
serves it one row at a time, with a save and a load halfway.
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from tabulate import tabulate

import avu
from avu.core.rows import Rows
from avu.models.glm import Logistic
from avu.training.tasks import Candidates, draw_chain
from benchmarks.tables import suite_tables, unseen_tables

METHODS = ("newton", "cubic", "avu")


def requests(frame: pd.DataFrame, kinds: list[str], seed: int) -> list[np.ndarray]:
    rows = Rows.of(pd.get_dummies(frame.drop(columns="y")), frame["y"])
    table, rng = Candidates(Logistic(), rows, None), np.random.default_rng(seed)
    return [draw_chain(rng, table, [kind], [len(frame) // 10])[0] for kind in kinds]


def kl(q: avu.Posterior, p: avu.Posterior) -> float:
    """Computed here, from what a user sees, and not by the library under test."""
    factor = np.linalg.cholesky(p.covariance)
    ratio = np.linalg.solve(factor, np.linalg.cholesky(q.covariance))
    shift = np.linalg.solve(factor, q.mean - p.mean)
    return float(
        ((ratio**2).sum() - len(shift) + shift @ shift) / 2 - np.log(np.diagonal(ratio)).sum()
    )


def serve(
    model: avu.FittedModel, parts: list[pd.DataFrame], method: str, refit: avu.Posterior
) -> tuple[float, float]:
    """The true KL and its estimate. Both are infinite if the request fails."""
    model = model.copy()
    try:
        for i, part in enumerate(parts, 1):
            model.forget(part, method)
            if i == len(parts) // 2:
                with tempfile.TemporaryDirectory() as folder:
                    model.save(Path(folder) / "m.avu")
                    model = avu.load(Path(folder) / "m.avu")
    except avu.ToleranceError:
        return np.inf, np.inf
    return kl(model.posterior, refit), model.kl_estimate


def measure(
    frame: pd.DataFrame, standardize: bool, kinds: list[str], stream: bool, seed: int
) -> np.ndarray:
    """Shaped (request, method, true KL or estimate)."""
    model, results = avu.fit(frame, "y", standardize=standardize, statistic="cubic"), []
    for index in requests(frame, kinds, seed):
        refit = avu.fit(
            frame.drop(index), "y", standardize=standardize, statistic="gaussian"
        ).posterior
        whole, singly = [frame.iloc[index]], [frame.iloc[[i]] for i in index] if stream else None
        results.append(
            [
                serve(model, singly if singly and method == "avu" else whole, method, refit)
                for method in METHODS
            ]
        )
    return np.array(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--suite", type=Path, help="the suite's folder; by default, tables from statsmodels"
    )
    parser.add_argument("--only", nargs="*", help="names of tables")
    parser.add_argument("--kinds", nargs="*", default=["uniform", "class", "region"])
    parser.add_argument("--count", type=int, default=10, help="requests of each kind")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--stream", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore", avu.AvuWarning)
    tables = suite_tables(options.suite) if options.suite else unseen_tables()
    tables = {name: tables[name] for name in options.only or tables}
    for standardize in (True, False):
        results = [
            measure(frame, standardize, options.kinds * options.count, options.stream, options.seed)
            for frame in tables.values()
        ]
        medians = np.array([np.median(result[..., 0], axis=0) for result in results])
        lines = np.column_stack([medians, medians[:, :2] / medians[:, 2:]])
        lines = np.vstack([lines, np.exp(np.log(lines).mean(0))])
        print(f"\nstandardize={standardize}")
        headers = (*METHODS, "newton / avu", "cubic / avu")
        formats = ("", ".1e", ".1e", ".1e", ".0f", ".1f")
        print(
            tabulate(
                lines, headers, "github", showindex=[*tables, "geometric mean"], floatfmt=formats
            )
        )
        pooled = np.concatenate(results)
        (newton, _, true), estimate = pooled[..., 0].T, pooled[:, 2, 1]
        print(
            f"{len(true)} requests, {np.isinf(true).sum()} failed; "
            f"kl_estimate covers {np.mean(estimate >= true):.1%}, "
            f"at a median of {np.median(estimate / true):.1f} times the truth; "
            f"{np.sum((true > 2 * newton) & (true > estimate))} over both it and twice newton",
            flush=True,
        )


if __name__ == "__main__":
    main()
