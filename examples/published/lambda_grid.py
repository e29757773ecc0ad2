"""The experiments of Nguyen, Low and Jaillet (2020), over their grid of thresholds lambda.

python train.py experiment=moons
python train.py experiment=banknote data.path=banknote.csv recipe.erased=erased.csv
"""

import itertools
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from avu import functional as F
from avu.core.arrays import Design, Flag, Matrix, Positions, Scalar, Status, Vector, require_ok
from avu.core.compilation import compiled
from avu.core.errors import InputError
from avu.core.gaussian import Gaussian, compiled_kl, renyi_divergence
from avu.core.rows import Rows
from avu.learners.direct import minimise
from avu.learners.variational import Variational
from avu.models.glm import Logistic
from avu.models.prediction import predictive_kl
from avu.reports.report import Findings, Line, MethodRow, Plot, Report, ReportTable, summary
from avu.research.config import Config, Name, Section, Share
from avu.research.evaluation.datasets import load_dataset
from avu.research.experiments.jobs import Recipe
from avu.research.experiments.settings import checked_recipe
from avu.tables.numbers import read_numbers
from avu.tables.reading import read_table
from avu.unlearners.per_request import minimise_eubo, moment_matched, squared_radius, weighted_nodes
from avu.unlearners.policy import Policy

_MODEL = Logistic()
_MAX_STEPS = 500  # chosen by hand: the longest search for the EUBO's minimum


class LambdaGrid(Section):
    """The table, the values of lambda, and the families of Gaussian to compare."""

    name: Literal["lambda_grid"]
    setup: Literal["moons", "table"]
    thresholds: list[Share]
    families: list[Literal["full", "diagonal"]]
    erased: Name | None = None


class Setup(NamedTuple):
    """A published experiment's logistic regression, with its one request."""

    name: str
    rows: Rows
    prior: Gaussian
    erased: Positions


def moons() -> Setup:
    """Builds the moons experiment, in which the 20 rightmost of 100 points are erased.

    The model is a sparse Gaussian process. Its logit is K_xu K_uu^-1 u, with u ~ N(0, K_uu).
    """
    from sklearn.datasets import make_moons

    def kernel(first: Design, second: Design) -> Design:
        return 4.7432 * np.exp(-((first[:, None] - second) ** 2) @ np.array([2.4232, 1.8230]) / 2)

    x, y = make_moons(100, noise=0.2, random_state=0)
    inducing = make_moons(20, noise=0.2, random_state=0)[0]
    precision = np.linalg.inv(kernel(inducing, inducing))
    rows = Rows.of(kernel(x, inducing) @ precision, y)
    return Setup("moons", rows, Gaussian(np.zeros(20), precision), np.argsort(x[:, 0])[-20:])


def from_table(config: Config, listing: str | None) -> Setup:
    """Takes a table's raw columns, and erases the rows in the file `listing` or random ones."""
    dataset = load_dataset(config.data, Logistic())
    n, n_columns = dataset.rows.x.shape
    order = np.random.default_rng(config.requests.seed).permutation(n)
    erased = order[: max(1, round(config.requests.fraction * n))]
    if listing is not None:
        table = read_table(listing)
        numbers = read_numbers(table, next(iter(table.columns)))
        erased = np.intersect1d(numbers, order).astype(int)
        if not 0 < len(erased) == len(numbers) < n:
            raise InputError(
                f"{listing} must list distinct row numbers from 0 to {n - 1}, and not all"
            )
    prior = Gaussian.isotropic(n_columns, config.data.prior_scale)
    return Setup(dataset.name, dataset.rows, prior, erased)


class LambdaGridRecipe(Recipe):
    """Each family is compared with retraining in that family. `avu` has the shipped weights."""

    reads = "data", "requests.fraction", "requests.seed", "method"

    def __init__(self, config: Config):
        super().__init__(config)
        recipe = checked_recipe(LambdaGrid, config)
        self._thresholds, self._families = recipe.thresholds, recipe.families
        self._setup = moons() if recipe.setup == "moons" else from_table(config, recipe.erased)
        _, rows, _, erased = self._setup
        retained = np.delete(np.arange(len(rows.y)), erased)
        self._groups = {"erased": rows.take(erased), "retained": rows.take(retained)}

    def report(self) -> Report:
        """Runs each baseline, and both of the paper's methods at every lambda."""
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
                fitted = _mean_field(prior, rows, fitted)
                refitted = _mean_field(prior, retained, refitted)
                methods["none diagonal"] = self._row(fitted, True, refitted)
            for threshold in self._thresholds:
                limit, label = squared_radius(threshold), f"{family} {threshold:g}"
                radius = limit if threshold else None
                q, worked = minimise_eubo(_MODEL, family, 1.0, _MAX_STEPS, erased, fitted, radius)
                methods[f"eubo {label}"] = self._row(q, worked, refitted)
                q = moment_matched(*weighted_nodes(_MODEL, erased, fitted, limit), family)
                methods[f"reverse_kl {label}"] = self._row(q, True, refitted)
        return {"methods": methods, "certificates": [], "findings": self._findings(methods)}

    def _row(self, q: Gaussian, worked: bool, reference: Gaussian) -> MethodRow:
        row = summary("kl", [float(compiled_kl(q, reference)) if worked else np.inf])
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
        table = ReportTable(
            "KL to retraining, in nats.",
            ["method", "predictions, erased", "predictions, retained", "parameters"],
            [[m, *r["kl_of_predictions"].values(), r["kl_median"]] for m, r in methods.items()],
        )
        description = (
            f"{name}: {len(erased)} of {len(rows.y)} rows erased. A method's name is followed by "
            "its family and its lambda. Each is compared with retraining in the same family."
        )
        return Findings(description, verdict, [table], plots)


def _mean_field(prior: Gaussian, rows: Rows, start: Gaussian) -> Gaussian:
    """Fits a Gaussian with a diagonal covariance, by variational inference.

        argmin_q  E_q[-log p(rows | W)] + KL(q || prior)

    Args:
        prior, rows: What to fit.
        start: A fit to the same rows with a full covariance.

    Raises:
        ConvergenceError: If the search does not converge.
    """
    q, converged = _solve(prior, rows, start)
    require_ok(Status.OK if converged else Status.NOT_CONVERGED, "the mean-field fit")
    return q


@compiled()
def _solve(prior: Gaussian, rows: Rows, start: Gaussian) -> tuple[Gaussian, Flag]:
    def energy(mean: Vector, root: Matrix) -> Scalar:
        return _MODEL.expected_loss(mean, root @ root.T, rows) + renyi_divergence(
            mean, root, prior, 1
        )

    return minimise(energy, start, "diagonal", 1000)
