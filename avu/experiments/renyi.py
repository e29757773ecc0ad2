"""Does the optimal deletion rule survive a Renyi divergence? A test on a grid.

*Optimal information deletion and Bayes' theorem* conjectures in its section 6 that it does.
"""

from typing import Any

import numpy as np
from scipy.special import expit

from avu.errors import InputError
from avu.experiments.recipe import Build, Config, Recipe, Report
from avu.reports.findings import Findings, Line, Plot, Table
from avu.unlearners.grid import Grid

_AXIS = np.linspace(-6, 8, 1401)
_EXACT = 1e-6


class RenyiRecipe(Recipe):
    """A logistic regression with one slope. Learning and deletion use the same divergence."""

    def __init__(self, config: Config, build: Build):
        super().__init__(config, build)
        recipe = config["recipe"]
        self._alphas, self._n, self._tables = recipe["alphas"], recipe["rows"], recipe["tables"]
        if not all(type(count) is int and count > 1 for count in (self._n, self._tables)):
            raise InputError("recipe.rows and recipe.tables must be whole numbers above 1")
        if not self._alphas or not all(isinstance(a, int | float) and a > 0 for a in self._alphas):
            raise InputError("recipe.alphas must be a list of positive numbers")
        self._m = int(np.clip(round(config["requests"]["fraction"] * self._n), 1, self._n - 1))

    def report(self) -> Report:
        rng = np.random.default_rng(self.config["seed"])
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
