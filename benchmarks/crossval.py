"""Cross-validation beside its peers, on the same draws.

python -m benchmarks.crossval FOLDER [roaches] [radon]

FOLDER holds roaches.csv and radon_mn.csv. Times leave out compilation and the first fit by NUTS.
avu's time is the whole public call, with its Gaussian fit and its statistic.
"""

import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import arviz_stats
import jax
import numpy as np
import pandas as pd
import xarray
from arviz_base import from_dict
from scipy.special import logsumexp
from tabulate import tabulate

import avu
from avu.core.compilation import double_precision
from avu.core.gaussian import Gaussian
from avu.learners.nuts import sample_posterior
from avu.learners.variational import Laplace
from avu.models.model import log_joints, row_losses, total_losses
from avu.store.fitting import name_of, prepare, resolved_model
from avu.store.settings import Settings
from avu.tables.inference import Roles
from avu.tables.reading import read_parts
from benchmarks import brute_force, models

# Each method gives every fold's elpd, and how many folds its own diagnostic flags.
Answer = tuple[np.ndarray, int | None]


class Peers:
    """They get avu's compiled densities, samplers and warm starts."""

    def __init__(
        self, table: pd.DataFrame, target: str, options: dict[str, Any], labels: pd.Series
    ):
        fitted = avu.fit(table, target, learner="nuts", **options)
        self.data, snapshot = fitted.to_arviz(), fitted._ledger.snapshot
        roles, model = Roles(target, offset=options.get("offset")), resolved_model(options["model"])
        settings = Settings.of_new_fit(name_of(model), 1.0, None, False, "auto")
        (self.rows,) = prepare(read_parts(table), roles, model, settings).raw
        self.model, self.prior, self.draws = (
            snapshot.preprocessor.model,
            snapshot.preprocessor.prior,
            snapshot.state.draws,
        )
        self.gaussian = snapshot.state.posterior
        self.folds = [np.flatnonzero(labels == label) for label in labels.unique()]
        self.noise = np.random.default_rng(0).standard_normal(
            (self.draws[..., 0].size, self.draws.shape[-1])
        )
        self.widest = max(map(len, self.folds))

    def likelihoods(self, fold: int, draws: np.ndarray) -> np.ndarray:
        rows = self.rows.take(self.folds[fold]).padded(self.widest)
        flat = draws.reshape(-1, draws.shape[-1])
        return -np.asarray(total_losses(self.model, rows, flat)).reshape(draws.shape[:-1])

    def plain(self) -> tuple[Any, Any]:
        losses = np.asarray(row_losses(self.model, self.rows, np.concatenate(self.draws)))
        by_fold = -np.stack([losses[:, fold].sum(1) for fold in self.folds], -1)
        groups = {
            "posterior": {"w": self.draws},
            "log_likelihood": {"y": by_fold.reshape(*self.draws.shape[:2], -1)},
        }
        data = from_dict(groups)
        return data, arviz_stats.loo(data, pointwise=True)

    def loo(self, count: int) -> Answer:
        return _answer(self.plain()[1])

    def loo_moment_match(self, count: int) -> Answer:
        def wrapped(function: Callable[..., np.ndarray]) -> Callable[..., xarray.DataArray]:
            def call(points: xarray.DataArray, *rest: int) -> xarray.DataArray:
                values = function(*rest, points.transpose("chain", "draw", ...).to_numpy())
                return xarray.DataArray(values, dims=("chain", "draw"))

            return call

        def joint(draws: np.ndarray) -> np.ndarray:
            values = np.asarray(
                log_joints(self.model, self.prior, self.rows, np.concatenate(draws))
            )
            return np.reshape(values, draws.shape[:2])

        data, plain = self.plain()
        points = data["posterior"]["w"]
        return _answer(
            arviz_stats.loo_moment_match(
                data, plain, wrapped(joint), wrapped(self.likelihoods), points, pointwise=True
            )
        )

    def nuts_refits(self, count: int) -> Answer:
        values, flagged = [], 0
        for fold in range(count):
            retained = self.rows.without(self.folds[fold])
            chains = sample_posterior(
                self.model, self.prior, retained, self.gaussian, self.draws.shape[1], fold
            )
            values.append(_log_mean(self.likelihoods(fold, chains.draws)))
            flagged += chains.problem is not None
        return np.array(values), flagged

    def laplace_refits(self, count: int) -> Answer:
        """The mean likelihood under each refit."""
        fits = map(self._laplace, range(count))
        return np.array(
            [_log_mean(self.likelihoods(i, self._draws(q))) for i, q in enumerate(fits)]
        ), None

    def laplace_refits_with_weights(self, count: int) -> Answer:
        """Each refit as an importance proposal, in avu's own ratio of normalisers."""
        whole = self._evidence(self._laplace(None), self.rows)
        parts = [
            self._evidence(self._laplace(i), self.rows.without(self.folds[i])) for i in range(count)
        ]
        return whole - np.array(parts), None

    def _laplace(self, fold: int | None) -> Gaussian:
        rows = self.rows if fold is None else self.rows.without(self.folds[fold])
        return jax.device_get(
            Laplace(1e-6, 200).fit(self.model, self.prior, rows, self.gaussian).posterior
        )

    def _draws(self, q: Gaussian) -> np.ndarray:
        return q.mean + self.noise @ np.linalg.inv(np.linalg.cholesky(q.precision))

    def _evidence(self, q: Gaussian, rows: Any) -> float:
        joints = np.asarray(log_joints(self.model, self.prior, rows, self._draws(q)))
        return (
            _log_mean(joints + (self.noise**2).sum(1) / 2) - np.linalg.slogdet(q.precision)[1] / 2
        )


def _log_mean(values: np.ndarray) -> float:
    return logsumexp(values) - np.log(values.size)


def _answer(result: Any) -> Answer:
    return result.elpd_i.to_numpy(), int((~(result.pareto_k <= 0.7)).sum())


def race(
    table: pd.DataFrame,
    target: str,
    options: dict[str, Any],
    group: str | None,
    evidence: Callable[[pd.DataFrame], float],
    refitted: int,
) -> str:
    """The refitting peers run the first `refitted` folds, and their time is scaled up to all."""
    labels = table[group] if group else pd.Series(table.index)
    whole = evidence(table)
    truth = np.array([whole - evidence(table[labels != label]) for label in labels.unique()])
    peers = Peers(table, target, options, labels)

    def own(count: int) -> Answer:
        result = avu.cross_validate(
            table, target, group=group, draws=peers.data, progress=False, **options
        )
        print(result, file=sys.stderr)
        return result.pointwise.to_numpy(), result.n_failed

    names = (
        "loo",
        "loo_moment_match",
        "laplace_refits",
        "laplace_refits_with_weights",
        "nuts_refits",
    )
    lines = []
    for name, method in {"avu": own, **{name: getattr(peers, name) for name in names}}.items():
        count = min(len(truth), refitted) if "refits" in name else len(truth)
        method(1)  # compiles
        start = time.perf_counter()
        values, flagged = method(count)
        seconds, errors = (time.perf_counter() - start) * len(truth) / count, values - truth[:count]
        off = (~(np.abs(errors) < 0.05)).sum()
        lines.append([name, count, errors.sum(), np.abs(errors).max(), off, flagged, seconds])
    headers = (
        "method",
        "folds run",
        "error of elpd",
        "worst fold",
        "folds off by 0.05",
        "flagged",
        "seconds",
    )
    return f"{len(truth)} folds; elpd by quadrature {truth.sum():.2f}\n\n" + tabulate(
        lines, headers, "github", floatfmt=".3g"
    )


def on_roaches(folder: Path) -> str:
    table, options = brute_force.roaches(folder), brute_force.ROACH_OPTIONS
    return race(table, "y", options, None, brute_force.roach_evidence, len(table))


def on_radon(folder: Path) -> str:
    table, options = pd.read_csv(folder / "radon_mn.csv"), {"model": models.radon}
    return race(table, "log_radon", options, "county", brute_force.radon_evidence, 8)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    cases = {"roaches": on_roaches, "radon": on_radon}
    with double_precision():
        for case in sys.argv[2:] or cases:
            print(f"{case}:", cases[case](Path(sys.argv[1])), end="\n\n", flush=True)
