"""Adopted scikit-learn models: python -m benchmarks.adoption FOLDER [tables | banking | wide]

FOLDER holds the suite and `banking77_minilm.npz`. Time nothing while other work runs.
"""

import resource
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import log_softmax
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.linear_model import LinearRegression, LogisticRegression, PoissonRegressor, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale

import avu
from benchmarks.tables import suite_tables

Table = Iterator[dict[str, Any]]
_TIGHT = {"tol": 1e-12, "solver": "newton-cholesky", "max_iter": 1000}


def timed(work: Callable[[], Any], repeats: int = 1) -> tuple[Any, float]:
    """The last result, and the least time in seconds."""
    times = []
    for _ in range(repeats):
        start, result = time.perf_counter(), work()
        times.append(time.perf_counter() - start)
    return result, min(times)


def cases(folder: Path) -> Iterator[tuple[str, Any, np.ndarray, np.ndarray]]:
    def arrays(frame: pd.DataFrame, target: str) -> tuple[np.ndarray, np.ndarray]:
        x = pd.get_dummies(frame.drop(columns=target), drop_first=True).to_numpy(float)
        return x, frame[target].to_numpy()

    suite = suite_tables(folder)
    x, y = load_breast_cancer(return_X_y=True)
    yield "logistic, breast cancer", LogisticRegression(), scale(x), y
    x, y = load_digits(return_X_y=True)
    yield "softmax, digits", LogisticRegression(), x / 16, y
    for name in ("banknote", "german_credit", "spambase"):
        x, y = arrays(suite[name], "y")
        yield f"logistic, {name}", LogisticRegression(), scale(x), y
    yield "balanced, spambase", LogisticRegression(class_weight="balanced"), scale(x), y
    yield "scaler, spambase", make_pipeline(StandardScaler(), LogisticRegression()), x, y
    x, y = arrays(pd.read_csv(folder / "winequality-red.csv", sep=None, engine="python"), "quality")
    yield "softmax, red wine", LogisticRegression(), scale(x), y
    yield "Poisson, red wine", PoissonRegressor(), scale(x), y
    yield "ridge, red wine", Ridge(), x, y
    yield "least squares, red wine", LinearRegression(), x, y
    rng = np.random.default_rng(0)
    for n, width in (200_000, 20), (50_000, 300):
        x = rng.normal(size=(n, width)) @ np.triu(rng.normal(size=(width, width))) / width**0.5
        score = x @ rng.normal(size=width) / width**0.5 * 3
        yield f"logistic, {n:,} x {width}", LogisticRegression(), x, score > rng.logistic(size=n)
    yield f"ridge, {n:,} x {width}", Ridge(), x, score + rng.normal(size=n)


def tables(folder: Path) -> Table:
    """The KL is half the squared distance to the refit, in its Hessian. It is a median of five."""
    for name, estimator, x, y in cases(folder):
        ids, rng = np.arange(len(y)), np.random.default_rng(0)
        fit, fitting = timed(lambda: clone(estimator).fit(x, y), 2)  # noqa: B023
        model, adopting = timed(lambda: avu.adopt(fit, x, y, ids), 2)  # noqa: B023
        tight, kls = clone(estimator), []
        own = tight[-1] if "scaler" in name else tight
        own.set_params(**_TIGHT if isinstance(own, LogisticRegression | PoissonRegressor) else {})
        for _ in range(5 if x.size < 1e6 else 1):
            gone = rng.choice(ids, len(y) // 100, replace=False)
            kept = np.delete(ids, gone)
            refit = tight.fit(x[kept], y[kept])
            truth = avu.adopt(refit, x[kept], y[kept], kept).posterior
            (served := model.copy()).forget((x[gone], y[gone], gone))
            gaps = [each.posterior.mean - truth.mean for each in (model, served)]
            precision = np.linalg.pinv(truth.covariance, hermitian=True)
            kls.append([gap @ precision @ gap / 2 for gap in gaps])
        none, kl = np.median(kls, 0)
        closer = np.median([a / b for a, b in kls])
        figures = {
            "none": none,
            "avu": kl,
            "closer": closer,
            "fit, s": fitting,
            "adopt, s": adopting,
        }
        yield {"case": name} | figures


def banking(folder: Path) -> Table:
    """Each KL is the gap in the retained rows' objective to a polish that goes on to 1e-8 nats."""
    data = np.load(folder / "banking77_minilm.npz")
    x, y, rng = data["x_train"].astype(float), data["y_train"], np.random.default_rng(0)
    ids = rng.permutation(len(y))
    estimator, fitting = timed(lambda: LogisticRegression(C=30, max_iter=1000).fit(x, y))
    model, adopting = timed(lambda: avu.adopt(estimator, x, y, np.arange(len(y))))
    yield {"case": "fit", "fit, s": fitting, "adopt, s": adopting}

    def rows(at: np.ndarray) -> tuple[np.ndarray, ...]:
        return x[at], y[at], at

    def objective(flat: np.ndarray, at: np.ndarray) -> tuple[float, np.ndarray]:
        w, own = flat.reshape(-1, x.shape[1] + 1), np.arange(len(at))
        log_p = log_softmax(w[:, 0] + x[at] @ w[:, 1:].T, 1)
        slopes = np.exp(log_p)
        slopes[own, y[at]] -= 1
        gradient = np.column_stack([slopes.sum(0), slopes.T @ x[at] + w[:, 1:] / 30])
        return np.square(w[:, 1:]).sum() / 60 - log_p[own, y[at]].sum(), gradient.ravel()

    for gone in ids[:96].reshape(3, -1):
        kept = np.setdiff1d(ids, gone)
        served, exact, polished = model.copy(), model.copy(), model.copy()
        receipt, seconds = timed(lambda: served.forget(rows(gone)))  # noqa: B023
        exact.forget(rows(gone), method="polish", retained=rows(kept))
        polish = polished.forget(rows(gone), tolerance=1e-4, retained=rows(kept))
        least, start = objective(exact.posterior.mean, kept)[0], model.posterior.mean
        none, kl, left = (
            objective(m.posterior.mean, kept)[0] - least for m in (model, served, polished)
        )

        def warm_refit(aim: float) -> float:
            """The time with the loosest `tol` that gets there. The default one does not move."""
            for tol in 10 ** np.arange(-4, -10, -0.5):
                warm = model.to_sklearn().set_params(warm_start=True, tol=tol)
                refit, seconds = timed(partial(warm.fit, x[kept], y[kept]))  # noqa: B023
                point = np.column_stack([refit.intercept_, refit.coef_]).ravel()
                if objective(point, kept)[0] - least <= aim:  # noqa: B023
                    break
            return seconds

        def stop(intermediate_result: Any) -> None:
            if intermediate_result.fun - least < 1e-4:  # noqa: B023
                raise StopIteration

        plain = minimize(objective, start, kept, "L-BFGS-B", True, callback=stop, tol=0)
        yield {
            **{"case": "32 rows", "none": none, "avu": kl, "closer": none / kl},
            **{
                "estimate": receipt.kl_estimate,
                "forget, s": seconds,
                "refit as close, s": warm_refit(kl),
            },
            **{
                "refit to 1e-4, s": warm_refit(1e-4),
                "polished": left,
                "passes": polish.diagnostics["n_passes"],
            },
            "plain passes": plain.nfev,
        }
    counts = []
    for _ in range(5):
        served, count = model.copy(), 0
        with suppress(avu.ToleranceError):
            for gone in rng.permutation(ids)[:3200].reshape(-1, 32):
                count += bool(served.forget(rows(gone)))
        counts.append(count)
    yield {"case": f"served in a row: {counts}", "peak GB": _peak()}


def wide(folder: Path) -> Table:
    """200 simulated classes of 384 features."""
    rng, ids = np.random.default_rng(0), np.arange(10_000)
    x = (rng.normal(size=(200, 384))[y := ids % 200] + 3 * rng.normal(size=(10_000, 384))) / 60
    fit, fitting = timed(lambda: LogisticRegression(C=30, max_iter=1000).fit(x, y))
    model, adopting = timed(lambda: avu.adopt(fit, x, y, ids))
    receipt, seconds = timed(lambda: model.forget((x[:32], y[:32], ids[:32])))
    kl = model.certify((x[32:], y[32:], ids[32:])).kl
    yield {
        **{"case": "200 classes", "fit, s": fitting, "adopt, s": adopting, "forget, s": seconds},
        **{"avu": kl, "estimate": receipt.kl_estimate, "peak GB": _peak()},
    }


def _peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    part = {"tables": tables, "banking": banking, "wide": wide}[(sys.argv[2:] or ["tables"])[0]]
    print(
        pd.DataFrame(part(Path(sys.argv[1]))).to_string(float_format="%.3g", na_rep="", index=False)
    )
