"""Two questions from the papers that need no training: the grid of lambda, and Renyi's orders."""

import itertools
from functools import partial

import numpy as np
from scipy.special import expit

from avu import functional as F
from avu.core.arrays import Status, require_ok
from avu.core.gaussian import Gaussian, compiled_kl
from avu.learners.direct import mean_field
from avu.learners.variational import Variational
from avu.models.glm import Logistic
from avu.models.prediction import predictive_kl
from avu.reports.report import Findings, Line, MethodRow, Plot, Report, Table, kl_summary
from avu.research.config import Config, LambdaGrid, Renyi
from avu.research.evaluation.datasets import from_table, moons
from avu.research.experiments.jobs import Recipe
from avu.unlearners.grid import Grid
from avu.unlearners.per_request import minimise_eubo, reweighted_gaussian, squared_radius
from avu.unlearners.policy import Policy

_MODEL = Logistic()
# Chosen by hand: the longest search for the EUBO's minimum, the grid of slopes, and the total
# variation below which two distributions on that grid count as equal.
_MAX_STEPS, _AXIS, _EXACT = 500, np.linspace(-6, 8, 1401), 1e-6


class LambdaGridRecipe(Recipe):
    """Each family is compared with retraining in that family. `avu` has the shipped weights."""

    def __init__(self, config: Config):
        super().__init__(config)
        recipe = config.recipe
        assert isinstance(recipe, LambdaGrid)
        self._thresholds, self._families = recipe.thresholds, recipe.families
        self._setup = moons() if recipe.setup == "moons" else from_table(config, recipe.erased)
        _, rows, _, erased = self._setup
        retained = np.delete(np.arange(len(rows.y)), erased)
        self._groups = {"erased": rows.take(erased), "retained": rows.take(retained)}

    def report(self) -> Report:
        (_, rows, prior, index), erased = self._setup, self._groups["erased"]
        learn = partial(F.learn, _MODEL, prior=prior, learner=Variational())
        state, fit = learn(rows)
        _, refit = learn(retained := rows.without(index), statistic="gaussian")
        require_ok(fit.status or refit.status, "the fit")
        methods = {}
        for method in (*self.baselines().values(), Policy().serving(_MODEL, state)):
            _, info = F.unlearn(_MODEL, state, erased, unlearner=method)
            worked = bool(info.status == Status.OK)
            methods[method.name] = self._row(info.posterior, worked, refit.posterior)
        for family in self._families:
            fitted, refitted = fit.posterior, refit.posterior
            if family == "diagonal":
                fitted = mean_field(_MODEL, prior, rows, fitted)
                refitted = mean_field(_MODEL, prior, retained, refitted)
                methods["none diagonal"] = self._row(fitted, True, refitted)
            for threshold in self._thresholds:
                limit, label = squared_radius(threshold), f"{family} {threshold:g}"
                radius = limit if threshold else None
                q, worked = minimise_eubo(_MODEL, family, 1.0, _MAX_STEPS, erased, fitted, radius)
                methods[f"eubo {label}"] = self._row(q, worked, refitted)
                q = reweighted_gaussian(_MODEL, family, erased, fitted, limit)
                methods[f"reverse_kl {label}"] = self._row(q, True, refitted)
        return {"methods": methods, "certificates": [], "findings": self._findings(methods)}

    def _row(self, q: Gaussian, worked: bool, reference: Gaussian) -> MethodRow:
        row = kl_summary([float(compiled_kl(q, reference)) if worked else np.inf])
        row["kl_of_predictions"] = {
            name: np.inf if row["failed"] else float(predictive_kl(_MODEL, q, reference, x).mean())
            for name, x in self._groups.items()
        }
        return row

    def _findings(self, methods: dict[str, MethodRow]) -> Findings:
        name, rows, _, erased = self._setup
        ticks, verdict, plots = [f"{threshold:g}" for threshold in self._thresholds], [], []
        for group in self._groups:
            kls = {method: row["kl_of_predictions"][group] for method, row in methods.items()}
            verdict.append(f"The closest on the {group} rows is {min(kls, key=kls.__getitem__)}.")
            lines = []
            for method, family in itertools.product(("eubo", "reverse_kl"), self._families):
                label, style = f"{method} {family}", "o-" if family == "full" else "s:"
                curve = [kls[f"{label} {tick}"] for tick in ticks]
                lines.append(Line(label, list(range(len(ticks))), curve, style))
            lines += [Line(method, None, [kl]) for method, kl in kls.items() if " " not in method]
            caption = f"On the {group} rows. A gap is a search that diverged."
            y_label = "mean KL between predictions (nats)"
            plots.append(Plot(caption, "lambda", y_label, lines, log_y=True, ticks=ticks))
        table = Table(
            "KL to retraining, in nats.",
            ["method", "predictions, erased", "predictions, retained", "parameters"],
            [[m, *r["kl_of_predictions"].values(), r["kl_median"]] for m, r in methods.items()],
        )
        description = (
            f"{name}: {len(erased)} of {len(rows.y)} rows erased. A method's name is followed by "
            "its family and its lambda. Each is compared with retraining in the same family."
        )
        return Findings(description, verdict, [table], plots)


class RenyiRecipe(Recipe):
    """Does the optimal deletion rule survive a Renyi divergence? A test on one logistic slope.

    *Optimal information deletion and Bayes' theorem* conjectures in its section 6 that it does.
    """

    def __init__(self, config: Config):
        super().__init__(config)
        recipe = config.recipe
        assert isinstance(recipe, Renyi)
        self._alphas, self._n, self._tables = recipe.alphas, recipe.rows, recipe.tables
        self._m = int(np.clip(round(config.requests.fraction * self._n), 1, self._n - 1))

    def report(self) -> Report:
        rng = np.random.default_rng(self.config.seed)
        trials = np.array([self._trial(rng) for _ in range(self._tables)]).transpose(1, 2, 0)
        methods: dict[str, MethodRow] = {
            f"alpha {alpha:g}": {
                **kl_summary(kls),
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
        table = Table(
            "Total variation to retraining. At alpha 1 the divergence is the KL.",
            ["order", "median", "worst", "doing nothing", "median KL"],
            list(zip(methods, medians, worst, of_none, kls, strict=True)),
        )
        lines = [Line("deletion", self._alphas, medians), Line("none", self._alphas, of_none)]
        y_label = "total variation to retraining"
        plot = Plot("The median over tables.", "alpha", y_label, lines, log_x=True)
        return Findings(description, verdict, [table], [plot])
