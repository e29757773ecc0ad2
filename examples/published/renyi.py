"""A test of the conjecture that optimal deletion equals retraining under a Renyi divergence.

python train.py experiment=renyi
"""

from typing import Annotated, Literal

import numpy as np
from pydantic import Field
from scipy.special import expit

from avu import Grid
from avu.reports.report import Findings, Line, MethodRow, Plot, Report, ReportTable, summary
from avu.research.config import Config, Positive, Section
from avu.research.experiments.jobs import Recipe
from avu.research.experiments.settings import checked_recipe

# Chosen by hand: the grid of slopes, and the total variation below which two distributions on that
# grid count as equal.
_AXIS, _EXACT = np.linspace(-6, 8, 1401), 1e-6


class Renyi(Section):
    """The orders of the divergence, and the size and number of the simulated tables."""

    name: Literal["renyi"]
    alphas: Annotated[list[Positive], Field(min_length=1)]
    rows: Annotated[int, Field(ge=2)]
    tables: Annotated[int, Field(ge=2)]


class RenyiRecipe(Recipe):
    """Does the optimal deletion rule survive a Renyi divergence? A test on one logistic slope.

    *Optimal information deletion and Bayes' theorem* conjectures in its section 6 that it does.
    """

    reads = ("requests.fraction",)

    def __init__(self, config: Config):
        super().__init__(config)
        recipe = checked_recipe(Renyi, config)
        self._alphas, self._n, self._tables = recipe.alphas, recipe.rows, recipe.tables
        self._m = int(np.clip(round(config.requests.fraction * self._n), 1, self._n - 1))

    def report(self) -> Report:
        """Compares deletion with retraining at each order, on every table."""
        rng = np.random.default_rng(self.config.seed)
        trials = np.array([self._trial(rng) for _ in range(self._tables)]).transpose(1, 2, 0)
        methods: dict[str, MethodRow] = {
            f"alpha {alpha:g}": {
                **summary("kl", kls),
                "total_variation": float(np.median(gaps)),
                "total_variation_max": float(gaps.max()),
                "total_variation_of_none": float(np.median(of_none)),
            }
            for alpha, (kls, gaps, of_none) in zip(self._alphas, trials, strict=True)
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
            learned = prior.learn(erased + retained, alpha=alpha)
            refit = prior.learn(retained, alpha=alpha)
            unlearned = learned.unlearn(erased, alpha=alpha)
            gaps = [float(np.abs(q.mass - refit.mass).sum() / 2) for q in (unlearned, learned)]
            results.append((unlearned.divergence(refit), gaps[0], gaps[1]))
        return results

    def _findings(self, methods: dict[str, MethodRow]) -> Findings:
        medians = [row["total_variation"] for row in methods.values()]
        worst = [row["total_variation_max"] for row in methods.values()]
        of_none = [row["total_variation_of_none"] for row in methods.values()]
        kls = [row["kl_median"] for row in methods.values()]
        holds = [name for name, gap in zip(methods, worst, strict=True) if gap < _EXACT]
        fails = [name for name in methods if name not in holds]
        description = (
            f"{self._tables} simulated tables of {self._n} rows, with {self._m} erased. Learning "
            "minimises the expected loss plus a Renyi divergence from the prior. Deletion "
            "minimises minus the erased rows' expected loss plus that divergence from the learned "
            "distribution."
        )
        verdict = [
            f"Deletion equals retraining at: {', '.join(holds) or 'no alpha tried'}.",
            f"It does not at: {', '.join(fails) or 'no alpha tried'}.",
        ]
        table = ReportTable(
            "Total variation to retraining. At alpha 1 the divergence is the KL.",
            ["order", "median", "worst", "doing nothing", "median KL"],
            list(zip(methods, medians, worst, of_none, kls, strict=True)),
        )
        lines = [Line("deletion", self._alphas, medians), Line("none", self._alphas, of_none)]
        y_label = "total variation to retraining"
        plot = Plot("The median over tables.", "alpha", y_label, lines, log_x=True)
        return Findings(description, verdict, [table], [plot])
