"""Two questions from the papers that need no training: the grid of lambda, and Renyi's orders."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.special import expit

from avu import functional as F
from avu.config import Config, LambdaGrid, Renyi
from avu.core.arrays import Status, require_ok
from avu.core.gaussian import Gaussian, compiled_kl
from avu.experiments.jobs import Recipe, Report
from avu.learners.direct import mean_field
from avu.learners.variational import Variational
from avu.models.glm import Logistic
from avu.models.prediction import predictive_kl
from avu.reports.datasets import from_table, moons
from avu.reports.report import Findings, Line, Plot, Table
from avu.unlearners.grid import Grid
from avu.unlearners.per_request import (
    minimise_eubo,
    reweighted_gaussian,
    squared_radius,
)
from avu.unlearners.policy import Policy
from avu.unlearners.state import State

_MODEL, _MAX_STEPS = Logistic(), 500
_GROUPS = ("erased", "retained")


class LambdaGridRecipe(Recipe):
    """Each family is compared with retraining in that family. `avu` has the shipped weights."""

    def __init__(self, config: Config):
        super().__init__(config)
        recipe = config.recipe
        assert isinstance(recipe, LambdaGrid)
        self._thresholds, self._families = recipe.thresholds, recipe.families
        self._setup = moons() if recipe.setup == "moons" else from_table(config, recipe.erased)
        _, rows, _, erased = self._setup
        self._groups = dict(
            zip(
                _GROUPS,
                (rows.take(erased), rows.take(np.delete(np.arange(len(rows.y)), erased))),
                strict=True,
            )
        )

    def report(self) -> Report:
        _, rows, prior, erased = self._setup
        tables = rows, rows.without(erased)
        options: dict[str, Any] = {"prior": prior, "learner": Variational()}
        state, fit = F.learn(_MODEL, rows, **options)
        fits = fit, F.learn(_MODEL, tables[1], statistic="gaussian", **options)[1]
        for fit in fits:
            require_ok(fit.status, "the fit")
        full = [fit.posterior for fit in fits]
        methods = {name: self._row(*result, full[1]) for name, result in self._one_pass(state)}
        for family in self._families:
            fitted, refitted = full
            if family == "diagonal":
                fitted, refitted = (
                    mean_field(_MODEL, prior, *pair) for pair in zip(tables, full, strict=True)
                )
                methods["none diagonal"] = self._row(fitted, True, refitted)
            for threshold in self._thresholds:
                limit, rest = squared_radius(threshold), (self._groups["erased"], fitted)
                results = {
                    "eubo": minimise_eubo(
                        _MODEL, family, 1.0, _MAX_STEPS, *rest, limit if threshold else None
                    ),
                    "reverse_kl": (reweighted_gaussian(_MODEL, family, *rest, limit), True),
                }
                for name, (q, worked) in results.items():
                    methods[f"{name} {family} {threshold:g}"] = self._row(q, worked, refitted)
        return {"methods": methods, "certificates": [], "findings": self._findings(methods)}

    def _one_pass(self, state: State) -> Iterator[tuple[str, tuple[Gaussian, bool]]]:
        for method in (*self.baselines().values(), Policy().serving(_MODEL, state)):
            _, info = F.unlearn(_MODEL, state, self._groups["erased"], unlearner=method)
            yield method.name, (info.posterior, bool(info.status == Status.OK))

    def _row(self, q: Gaussian, worked: bool, reference: Gaussian) -> dict[str, Any]:
        kl = float(compiled_kl(q, reference)) if worked else np.inf
        failed = not np.isfinite(kl)
        predictive = {
            group: np.inf if failed else float(predictive_kl(_MODEL, q, reference, rows).mean())
            for group, rows in self._groups.items()
        }
        figures = dict.fromkeys(("kl_median", "kl_mean", "kl_max"), kl)
        return {**figures, "failed": int(failed), "requests": 1, "kl_of_predictions": predictive}

    def _findings(self, methods: dict[str, Any]) -> dict[str, Any]:
        name, rows, _, erased = self._setup
        scores = {method: row["kl_of_predictions"] for method, row in methods.items()}
        ticks = [f"{threshold:g}" for threshold in self._thresholds]

        def plot(group: str) -> Plot:
            lines = [
                Line(
                    f"{method} {family}",
                    list(range(len(ticks))),
                    [scores[f"{method} {family} {tick}"][group] for tick in ticks],
                    "o-" if family == "full" else "s:",
                )
                for method in ("eubo", "reverse_kl")
                for family in self._families
            ]
            lines += [
                Line(method, None, [row[group]])
                for method, row in scores.items()
                if " " not in method
            ]
            caption = f"On the {group} rows. A gap is a search that diverged."
            return Plot(
                caption,
                "lambda",
                "mean KL between predictions (nats)",
                lines,
                log_y=True,
                ticks=ticks,
            )

        best = {group: min(scores, key=lambda method: scores[method][group]) for group in _GROUPS}
        return Findings(
            f"{name}: {len(erased)} of {len(rows.y)} rows erased. "
            "A method's name is followed by its "
            "family and its lambda. Each is compared with retraining in the same family.",
            [f"The closest on the {group} rows is {method}." for group, method in best.items()],
            [
                Table(
                    "KL to retraining, in nats.",
                    ["method", "predictions, erased", "predictions, retained", "parameters"],
                    [
                        [method, *scores[method].values(), row["kl_median"]]
                        for method, row in methods.items()
                    ],
                )
            ],
            [plot(group) for group in _GROUPS],
        ).plain()


# Does the optimal deletion rule survive a Renyi divergence? A test on a grid.
#
# *Optimal information deletion and Bayes' theorem* conjectures in its section 6 that it does.

_AXIS = np.linspace(-6, 8, 1401)
_EXACT = 1e-6


class RenyiRecipe(Recipe):
    """A logistic regression with one slope. Learning and deletion use the same divergence."""

    def __init__(self, config: Config):
        super().__init__(config)
        recipe = config.recipe
        assert isinstance(recipe, Renyi)
        self._alphas, self._n, self._tables = recipe.alphas, recipe.rows, recipe.tables
        self._m = int(np.clip(round(config.requests.fraction * self._n), 1, self._n - 1))

    def report(self) -> Report:
        rng = np.random.default_rng(self.config.seed)
        trials = np.array([self._trial(rng) for _ in range(self._tables)])
        medians, worst = np.median(trials, axis=0), trials.max(0)
        methods = {
            f"alpha {alpha:g}": {
                "kl_median": float(medians[i, 0]),
                "kl_mean": float(trials[:, i, 0].mean()),
                "kl_max": float(worst[i, 0]),
                "failed": 0,
                "total_variation": float(medians[i, 1]),
                "total_variation_max": float(worst[i, 1]),
                "total_variation_of_none": float(medians[i, 2]),
            }
            for i, alpha in enumerate(self._alphas)
        }
        return {"methods": methods, "certificates": [], "findings": self._findings(methods)}

    def _trial(self, rng: np.random.Generator) -> list[tuple[float, float, float]]:
        """For each alpha: the KL and total variation to retraining, and that of doing nothing."""
        x = rng.normal(size=self._n)
        signs = np.where(rng.random(self._n) < expit(x), 1.0, -1.0)
        losses = np.logaddexp(0, -np.outer(signs * x, _AXIS))
        erased, retained = losses[: self._m].sum(0), losses[self._m :].sum(0)
        prior, results = Grid.over([_AXIS], -(_AXIS**2) / 2), []
        for alpha in self._alphas:
            learned, refit = (
                prior.learn(loss, alpha=alpha) for loss in (erased + retained, retained)
            )
            unlearned = learned.unlearn(erased, alpha=alpha)
            gaps = [float(np.abs(q.mass - refit.mass).sum() / 2) for q in (unlearned, learned)]
            results.append((unlearned.divergence(refit), gaps[0], gaps[1]))
        return results

    def _findings(self, methods: dict[str, Any]) -> dict[str, Any]:
        keys = ("total_variation", "total_variation_max", "total_variation_of_none", "kl_median")
        holds = [name for name, row in methods.items() if row["total_variation_max"] < _EXACT]
        fails = [name for name in methods if name not in holds]
        lines = [
            Line(label, self._alphas, [row[key] for row in methods.values()])
            for label, key in (("deletion", keys[0]), ("none", keys[2]))
        ]
        return Findings(
            f"{self._tables} simulated tables of {self._n} rows, with {self._m} erased. Learning "
            "minimises the expected loss plus a Renyi divergence from the prior. "
            "Deletion minimises "
            "minus the erased rows' expected loss plus that divergence from the learned "
            "distribution.",
            [
                f"Deletion equals retraining at: {', '.join(holds) or 'no alpha tried'}.",
                f"It does not at: {', '.join(fails) or 'no alpha tried'}.",
            ],
            [
                Table(
                    "Total variation to retraining. At alpha 1 the divergence is the KL.",
                    ["order", "median", "worst", "doing nothing", "median KL"],
                    [[name, *(row[key] for key in keys)] for name, row in methods.items()],
                )
            ],
            [
                Plot(
                    "The median over tables.",
                    "alpha",
                    "total variation to retraining",
                    lines,
                    log_x=True,
                )
            ],
        ).plain()
