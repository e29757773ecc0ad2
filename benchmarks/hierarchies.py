"""Hierarchical models at their real size, beside NumPyro's own NUTS.

python -m benchmarks.hierarchies [folds] [erase] [rows] [radon=FOLDER]

A NUTS run is one chain of 1,000 warm-up steps and 1,000 draws, with its compilation.
"""

import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.infer import MCMC, NUTS
from scipy.special import logsumexp

import avu
from benchmarks import brute_force, models
from benchmarks.accuracy import kl
from benchmarks.speed.measuring import in_own_process, timed


def intercepts(group: jax.Array, x: jax.Array, y: jax.Array, binary: bool = False) -> None:
    mean, slope = (numpyro.sample(name, dist.Normal(0, 5)) for name in ("mean", "slope"))
    tau = numpyro.sample("tau", dist.HalfNormal(1))
    with numpyro.plate("groups", len(np.unique(group))):
        level = mean + tau * numpyro.sample("z", dist.Normal())[group] + slope * x
    if binary:
        numpyro.sample("y", dist.Bernoulli(logits=level), obs=y)
    else:
        numpyro.sample("y", dist.Normal(level, numpyro.sample("sigma", dist.HalfNormal(1))), obs=y)


def logistic_intercepts(group: jax.Array, x: jax.Array, y: jax.Array) -> None:
    intercepts(group, x, y, binary=True)


def centred(group: jax.Array, x: jax.Array, y: jax.Array) -> None:
    mean, slope = (numpyro.sample(name, dist.Normal(0, 5)) for name in ("mean", "slope"))
    tau, sigma = (numpyro.sample(name, dist.HalfNormal(1)) for name in ("tau", "sigma"))
    with numpyro.plate("groups", len(np.unique(group))):
        level = numpyro.sample("level", dist.Normal(mean, tau))[group] + slope * x
    numpyro.sample("y", dist.Normal(level, sigma), obs=y)


def grouped(n_groups: int, model: Callable[..., None] = intercepts, tau: float = 0.6) -> Any:
    rng, group = np.random.default_rng(0), np.arange(20 * n_groups) % n_groups
    x = rng.normal(size=len(group))
    y = 1 + tau * rng.normal(size=n_groups)[group] + 0.5 * x
    y = 1 * (y + rng.logistic(size=len(y)) > 0) if model is logistic_intercepts else rng.normal(y)
    return pd.DataFrame({"group": group, "x": x, "y": y}).reset_index(names="id")


def nuts(model: Callable[..., None], table: pd.DataFrame) -> MCMC:
    sampler = MCMC(NUTS(model), num_warmup=1000, num_samples=1000, progress_bar=False)
    sampler.run(jax.random.key(0), *(table[name].to_numpy() for name in ("group", "x", "y")))
    jax.block_until_ready(sampler.get_samples())
    return sampler


def exact_folds(table: pd.DataFrame) -> np.ndarray:
    """Each group's log predictive density under `intercepts`, with tau and sigma on a grid."""
    cells = np.column_stack([np.ones(len(table)), table.x, table.y])
    rows = np.stack([cells[table.group == k] for k in table.group.unique()])
    grid = np.meshgrid(np.arange(0.004, 1.2, 0.008), np.arange(0.8, 1.2, 0.005))
    (tau, sigma), n = (part.reshape(-1, 1, 1, 1) for part in grid), rows.shape[1]
    sums, whole = rows.sum(1), sigma**2 + n * tau**2
    products = (rows.mT @ rows - tau**2 / whole * sums[:, :, None] * sums[:, None]) / sigma**2
    each = (np.log(whole) + (n - 1) * np.log(sigma**2) + n * np.log(2 * np.pi))[..., 0, 0]

    def evidence(products: np.ndarray, count: int) -> np.ndarray:
        factor = np.linalg.cholesky(products + np.diag([0.04, 0.04, 0]))
        pivots = np.diagonal(factor, axis1=2, axis2=3)
        terms = count * each + 2 * np.log(pivots[..., :2]).sum(2) + pivots[..., 2] ** 2
        return logsumexp(-(terms + (tau**2 + sigma**2)[..., 0, 0]) / 2, axis=0)

    total = products.sum(1, keepdims=True)
    return evidence(total, len(rows)) - evidence(total - products, len(rows) - 1)


def _folds(model: Callable[..., None], job: str) -> str:
    table = grouped(300, model)
    sampler, sampling = timed(lambda: [nuts(model, table)])
    options = {"model": model, "draws": sampler[0]}
    if job == "fit":
        seconds = timed(lambda: [avu.fit(table, "y", "id", **options).n_rows])[1]
        return f"NUTS {sampling:.1f} s, fit {seconds:.1f} s"
    results, seconds = timed(lambda: [avu.cross_validate(table, "y", group="group", **options)])
    text = f"NUTS {sampling:.1f} s, all folds {seconds:.1f} s, {results[0]}"
    if model is logistic_intercepts:
        return text
    errors = results[0].pointwise - exact_folds(table)
    return f"{text}; elpd off by {errors.sum():.3f}, the worst fold by {errors.abs().max():.3f}"


def folds() -> None:
    for model in (intercepts, centred, logistic_intercepts):
        for job in ("fit", "folds"):  # apart, so that each pays for its own compilation
            print(
                f"300 groups, {model.__name__}:", in_own_process(_folds, model, job)[0], flush=True
            )


def _erasures(model: avu.FittedModel, table: pd.DataFrame, parts: list[Any]) -> str:
    ratios, times = [], []
    for gone in parts:
        refit, kls = model.copy(), {}
        refit.forget(table[gone], "retrain", retained=table[~gone])
        for method in ("newton", "avu", "avu"):
            after = model.copy()
            seconds = timed(lambda: after.forget(table[gone], method).n_rows)[1]  # noqa: B023
            kls[method] = kl(after.posterior, refit.posterior)
        ratios.append(kls["newton"] / kls["avu"])
        times.append(seconds)
    mean = np.exp(np.log(ratios).mean())
    return f"{np.median(times):.3f} s, {mean:.0f} times below Newton (least {min(ratios):.1f})"


def _erase(model: Callable[..., None]) -> str:
    table = grouped(1000, model)
    fitted, seconds = timed(lambda: [avu.fit(table, "y", "id", model)])
    text = _erasures(fitted[0], table, [table.group == k for k in range(5)])
    return f"fit {seconds:.0f} s; a group in {text}"


def erase() -> None:
    for model in (intercepts, centred, logistic_intercepts):
        text, peak = in_own_process(_erase, model)
        refit = timed(lambda: [nuts(model, grouped(1000, model).query("group < 999"))])[1]  # noqa: B023
        print(
            f"1,000 groups, {model.__name__}: {text}; {peak:.2f} GB; NUTS {refit:.0f} s", flush=True
        )


def rows() -> None:
    """The second call is timed, so that compilation does not hide the growth."""
    for name in ("hierarchy", "logistic"):
        times = []
        for n_groups in (30, 300):
            table = grouped(n_groups, intercepts if name == "hierarchy" else logistic_intercepts)
            options: dict[str, Any] = {"model": intercepts} if name == "hierarchy" else {}
            options["draws"] = avu.fit(table, "y", "id", draws=2000, **options).to_arviz()
            for _ in range(2):
                result, seconds = timed(lambda: [avu.cross_validate(table, "y", "id", **options)])  # noqa: B023
            times.append(f"{len(table)} rows in {seconds:.1f} s, {result[0].n_failed} failed")
        print(f"leave-one-out, {name}:", "; ".join(times), flush=True)


def radon(folder: str) -> None:
    table = pd.read_csv(Path(folder) / "radon_mn.csv").reset_index(names="id")
    options: dict[str, Any] = {"target": "log_radon", "id": "id", "model": models.radon}
    counties = [table.county == name for name in table.county.unique()]
    print("radon, a county:", _erasures(avu.fit(table, **options), table, counties[::4]))
    options["draws"] = avu.fit(table, learner="nuts", **options).to_arviz()
    for _ in range(2):
        result, seconds = timed(lambda: [avu.cross_validate(table, group="county", **options)])
    whole = brute_force.radon_evidence(table)
    errors = result[0].pointwise - [whole - brute_force.radon_evidence(table[~c]) for c in counties]
    print(f"radon, all counties: {seconds:.1f} s, {result[0]}")
    print(f"elpd off by {errors.sum():.3f}, the worst fold by {errors.abs().max():.3f}", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore", avu.AvuWarning)
    for section in sys.argv[1:] or ("folds", "erase", "rows"):
        name, *arguments = section.split("=")
        globals()[name](*arguments)
