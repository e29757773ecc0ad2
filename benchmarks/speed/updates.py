"""The compiled update, batches of single rows, and the number of compilations."""

import functools
from typing import Any

import jax
import numpy as np
from scipy.special import expit

import avu
from avu.core.compilation import compiled, double_precision
from avu.core.gaussian import Gaussian
from avu.core.rows import Rows
from avu.learners.variational import Variational
from avu.models.glm import Logistic
from avu.statistics.state import Statistic
from avu.unlearners.amortized import shipped_weights
from avu.unlearners.gaussian import Cubic, Newton
from avu.unlearners.unlearner import Request
from benchmarks.speed.measuring import Results, design, medians, simulated

_BATCH = 4096


def measure(results: Results) -> None:
    headers = ("parameters", "microseconds for", "newton", "cubic", "avu", "avu / newton")
    results.table(headers, [row for size in (16, 64) for row in _updates(size)])
    results.table(("single rows, 16 parameters", "a second"), _batches())
    results.say(f"1,000 requests of 1 to 3,000 rows compile {_compilations()} times.")


@compiled()
def _posterior_alone(method: Any, statistic: Any, request: Request) -> Gaussian:
    return method.update(Logistic(), statistic, request).posterior


@compiled()
def _with_renewal(method: Any, statistic: Any, request: Request) -> Any:
    return method.unlearn(Logistic(), statistic, request)


@double_precision()
def _updates(size: int) -> list[list[Any]]:
    rows, prior = Rows.of(*design(simulated(10_000, size))), Gaussian.isotropic(size, 1.0)
    posterior = Variational().fit(Logistic(), prior, rows).posterior
    statistic = Statistic("cubic").of(Logistic(), 1.0, prior, posterior, rows)
    request, lines = jax.device_put(Request(rows.take(slice(32)), prior)), []
    methods = Newton(), Cubic(), shipped_weights("logistic", "cubic").unlearner
    for label, update in (
        ("the posterior and T(D)", _with_renewal),
        ("the posterior alone", _posterior_alone),
    ):
        calls = {m.name: functools.partial(update, m, statistic, request) for m in methods}
        times = medians(calls, 10, 20)
        lines.append(
            [size, label, *(1e6 * t for t in times.values()), times["avu"] / times["newton"]]
        )
    return lines


def _batches() -> list[list[Any]]:
    table = simulated(10_000, 16)
    model, rows = avu.fit(table, "y", "id", standardize=False), table[:_BATCH]
    x, y = np.c_[np.ones(_BATCH), rows.iloc[:, :15]], rows["y"].to_numpy()
    mean, precision = model.posterior.mean, np.linalg.inv(model.posterior.covariance)

    def numpy_loop() -> None:
        for row, label in zip(x, y, strict=True):
            p = expit(row @ mean)
            covariance = np.linalg.inv(precision - p * (1 - p) * np.outer(row, row))
            _ = mean + covariance @ row * (p - label)

    calls: dict[str, Any] = {
        f"preview, {method}": functools.partial(model.preview, rows, method)
        for method in ("avu", "cubic", "newton")
    }
    times = medians(calls | {"a NumPy loop of Newton steps": numpy_loop}, 7, 1)
    return [[name, _BATCH / seconds] for name, seconds in times.items()]


def _compilations() -> int:
    table, events = simulated(1_000_000, 16), []
    sizes = np.geomspace(1, 3000, 1000).round().astype(int)
    ends = np.cumsum(np.random.default_rng(0).permutation(sizes))
    model = avu.fit(table, "y", "id")
    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    for start, end in zip([0, *ends], ends, strict=False):
        model.forget(table[start:end])
    return sum(name.endswith("backend_compile_duration") for name in events)
