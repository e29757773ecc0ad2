"""Per-request variational unlearning over the grid of lambda, beside the one-pass methods."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from avu.certificates.rerun import compiled_kl
from avu.errors import InputError
from avu.evaluation.published_setups import from_table, moons
from avu.experiments.recipe import Build, Config, Recipe, Report
from avu.learners.mean_field import mean_field
from avu.learners.variational import Variational
from avu.models.logistic import Logistic
from avu.models.prediction import predictive_kl
from avu.reports.findings import Findings, Line, Plot, Table
from avu.shipped import shipped_weights
from avu.statistics.expansion import Request
from avu.statistics.statistic import summarise
from avu.unlearners.adjusted import check_options, squared_radius
from avu.unlearners.eubo import minimise_eubo
from avu.unlearners.reverse_kl import reweighted_gaussian
from avu.values.gaussian import Gaussian
from avu.values.status import Status, require_ok

_MODEL, _MAX_STEPS = Logistic(), 500
_GROUPS = ("erased", "retained")


class LambdaGridRecipe(Recipe):
    """Each family is compared with retraining in that family. `avu` has the shipped weights."""

    def __init__(self, config: Config, build: Build):
        super().__init__(config, build)
        recipe = config["recipe"]
        if recipe["setup"] not in ("moons", "table"):
            raise InputError(f"recipe.setup must be moons or table, not {recipe['setup']!r}")
        self._thresholds, self._families = recipe["thresholds"], recipe["families"]
        for threshold in self._thresholds:
            for family in self._families:
                check_options(threshold, family)
        self._setup = moons() if recipe["setup"] == "moons" else from_table(config)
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
        fits = [jax.device_get(Variational().fit(_MODEL, prior, part)) for part in tables]
        for fit in fits:
            require_ok(fit.status, "the fit")
        full = [fit.posterior for fit in fits]
        methods = {name: self._row(*result, full[1]) for name, result in self._one_pass(full[0])}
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

    def _one_pass(self, fitted: Gaussian) -> Iterator[tuple[str, tuple[Gaussian, bool]]]:
        _, rows, prior, _ = self._setup
        statistic = summarise("cubic", _MODEL, 1.0, prior, fitted, rows)
        shipped = shipped_weights(_MODEL.name, "cubic")
        assert shipped is not None
        for method in (*self.baselines().values(), shipped.unlearner):
            request = Request(self._groups["erased"], prior)
            result = method.unlearn(_MODEL, fitted.mean, statistic, request)
            yield method.name, (result.posterior, result.status == Status.OK)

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
