"""Heads at their mode, through the public interface, beside scikit-learn."""

import signal
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

import avu
from avu.core.rows import Rows
from avu.learners.mode import minimum
from avu.models.head_objective import HeadObjective
from avu.models.heads import ClassifierHead
from avu.research.experiments.wide import embedded
from avu.tables.arrays import read_labelled
from benchmarks.speed.measuring import Results, in_own_process, medians, simulated, timed

FASHION = "/usr/share/datasets/fashion-mnist"
_TOLERANCES = 10.0 ** -np.arange(4, 13, 0.5)


def _data(model: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    x, y = read_labelled(FASHION).train[:2]
    x, y = (x, y % 2) if model == "logistic" else (embedded(x, x, 512), y)
    return x, y.astype(int), np.arange(len(y))


def _part(table: tuple[np.ndarray, ...], rows: Any) -> tuple[np.ndarray, ...]:
    return tuple(column[rows] for column in table)


def measure(results: Results) -> None:
    square = np.ones((4096, 4096))
    seconds = medians(
        {"product": lambda: square @ square, "read": lambda: square @ square[0]}, 2, 1
    )
    rate, bandwidth = 2 * 4096**3 / seconds["product"] / 1e9, square.nbytes / seconds["read"] / 1e9
    results.say(f"The machine multiplies at {rate:.0f} GFLOP/s, and reads at {bandwidth:.0f} GB/s.")
    columns = {}
    for model in ("logistic", "softmax"):
        (point, own), peak = in_own_process(_own, model)
        own["peak GB, with the data"] = peak
        columns[model] = own | in_own_process(_peer, model, point)[0]
    rows = [[name, *(column[name] for column in columns.values())] for name in columns["softmax"]]
    results.table(("", *columns), rows)
    _tightness(results)


def _own(model: str) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    table = _data(model)
    fitted, fitting = timed(lambda: avu.fit(*table, model=model, learner="mode"))
    proved, proving = timed(lambda: avu.fit(*table, model=model, learner="mode", noise=0.1))
    figures: dict[str, Any] = {"fit, s": fitting, "fit with noise, s": proving}
    points = {"before": fitted.posterior.mean}
    proved.forget(_part(table, slice(32)))
    points["after"] = proved.posterior.mean
    requests = (_part(table, slice(start, start + 32)) for start in range(32, 10**4, 32))
    # The stream is timed to its end, even where the default tolerance would have stopped it.
    stream = {0: lambda: proved.forget(next(requests), tolerance=np.inf)}
    figures["forget, s"] = medians(stream, 3, 5)[0]
    figures["estimate after 16 such requests"] = proved.kl_estimate
    figures["error after them"] = proved.certify(_part(table, slice(-proved.n_rows, None))).kl
    for m in (32, 3000):
        polished, rest = fitted.copy(), _part(table, slice(m, None))
        receipt, seconds = timed(lambda: polished.forget(_part(table, slice(m)), "avu", 1e-8, rest))  # noqa: B023
        # Where noise could not hide the rows after a polish, the model is refitted instead.
        figures[f"polish after {m}: method"] = receipt.method
        figures[f"polish after {m}: passes"] = receipt.diagnostics.get("n_passes", np.nan)
        figures[f"polish after {m}: s"] = seconds
        figures[f"polish after {m}: error"] = polished.certify(rest).kl
    return points, figures


def _peer(model: str, points: dict[str, np.ndarray]) -> dict[str, Any]:
    x, y, _ = _data(model)
    head, design = ClassifierHead(10 if model == "softmax" else None), np.c_[np.ones(len(x)), x]
    penalty = np.r_[0.0, np.ones(x.shape[1])]
    before, after = (points[key].reshape(-1, design.shape[1]) for key in ("before", "after"))

    def error_of(rows: slice, start: np.ndarray) -> Callable[[np.ndarray], float]:
        objective = HeadObjective(head, penalty, [Rows.of(design[rows], y[rows])])
        best = minimum(objective, head.outputs.T @ start, 1e-14).w
        return lambda w: objective.error(head.outputs.T @ w, best)

    error = error_of(slice(32, None), after)
    warm = _quickest(x[32:], y[32:], before, error, error(after))
    cold = _quickest(x, y, None, error_of(slice(None), before), 1e-8)
    return {
        "error after 32": error(after),
        "scikit-learn, warm, to that error: s": warm[0],
        "its solver": warm[1],
        "scikit-learn, cold, to 1e-8: s": cold[0],
        "its solver, cold": cold[1],
    }


def _quickest(
    x: np.ndarray, y: np.ndarray, start: Any, error: Callable[[np.ndarray], float], enough: float
) -> tuple[float, str]:
    """Each solver runs with ever more effort, until it is close enough or slower than the best.

    It does so in both precisions. Single precision is quicker, but may stall short of the mark.
    """
    best = (np.inf, "")
    steps = [{"max_iter": k, "tol": 1e-14} for k in range(1, 30)]
    tolerances = [{"max_iter": 10**4, "tol": tol} for tol in _TOLERANCES]
    cold, wide = start is None, x.shape[1] * (y.max() + 1) > 2000
    ladders = {"newton-cg": tolerances[6 * cold :], "lbfgs": tolerances[6 * cold :]}
    # On a wide softmax one of its steps takes longer than a whole fit by the others.
    ladders["newton-cholesky"] = steps[:1] if wide else steps[6 * cold :]

    def attempt(rows: np.ndarray, solver: str, effort: dict[str, Any]) -> tuple[float, bool]:
        peer = LogisticRegression(solver=solver, warm_start=True, **effort)
        if not cold:
            peer.intercept_, peer.coef_ = start[:, 0].copy(), start[:, 1:].copy()
        try:
            with warnings.catch_warnings(action="ignore"), _within(best[0]):
                seconds = timed(lambda: peer.fit(rows, y))[1]
        except TimeoutError:
            return np.inf, False
        return seconds, error(np.c_[peer.intercept_, peer.coef_]) <= enough

    for (solver, ladder), dtype in product(ladders.items(), ("float64", "float32")):
        rows = x.astype(dtype)
        if best[1]:
            seconds, close = attempt(rows, solver, ladder[-1])
            if seconds < np.inf and not close:  # it stalls, so no smaller effort will do
                continue
        for effort in ladder:
            seconds, close = attempt(rows, solver, effort)
            if close:
                best = min(best, (seconds, f"{solver}, {dtype}"))
            if seconds >= best[0]:
                break
    return best


@contextmanager
def _within(seconds: float) -> Iterator[None]:
    """Stops a fit once it can no longer be the quickest. Some would go on for many minutes."""

    def stop(*_: Any) -> None:
        raise TimeoutError

    signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, seconds if seconds < np.inf else 0)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _tightness(results: Results) -> None:
    table: pd.DataFrame = simulated(100_000, 16)
    model, rows = avu.fit(table, "y", "id", learner="mode", noise=0.01), []
    for method in ("newton", "cubic"):
        ratios = []
        for index in np.arange(20 * 32).reshape(20, -1):
            after = model.copy()
            bound = after.forget(table.iloc[index], method).diagnostics["distance_bound"]
            ratios.append(bound / (2 * after.certify(table.drop(index)).kl) ** 0.5)
        rows.append([method, *np.quantile(ratios, [0, 0.5, 1]).tolist()])
    results.table(("bound / true distance", "least", "median", "most"), rows)
