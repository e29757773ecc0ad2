"""A wide head at its mode: each method against the refit, and how many removals fit in a budget."""

import functools
import math
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from avu import functional as F
from avu.core.arrays import Design, Positions, require_ok
from avu.core.errors import InputError
from avu.core.gaussian import IndependentNormal
from avu.core.progress import progress_bar
from avu.core.rows import Rows
from avu.learners.mode import Mode, minimum, objective_of
from avu.migrations.wide_run import warn_of_unused_network
from avu.models.family import Family
from avu.models.glm import Logistic
from avu.models.head_objective import HeadObjective
from avu.models.heads import Coefficients, head_of
from avu.models.softmax import Softmax
from avu.reports.report import Findings, Line, MethodRow, Plot, Report, ReportTable, summary
from avu.research.config import BudgetConfig, Config, Wide
from avu.research.evaluation.datasets import with_extractor
from avu.research.experiments.jobs import Recipe
from avu.research.experiments.run_folder import RunFolder
from avu.research.training.tasks import Split
from avu.statistics.blocks import MAX_WHOLE_CLASSES, MAX_WHOLE_PARAMETERS
from avu.statistics.inverse import StoredInverse
from avu.statistics.proof import FIT_AIM, gaussian_epsilon
from avu.statistics.state import State
from avu.tables.arrays import read_labelled, with_test_rows
from avu.tables.table import check_limit
from avu.unlearners.certified_removal import budget, newton_step, residual_scale
from avu.unlearners.head import STEPS
from avu.unlearners.polish import POLISHED, HeadPolish

_REFIT = 1e-16  # nats
# How many draws of its noise a method's accuracy is averaged over.
_DRAWS = 8


def embedded(train: Design, others: Design, width: int | None) -> Design:
    """Random ReLU features of the centred inputs, or with no `width` the inputs themselves."""
    if width is None:
        return others
    weights = np.random.default_rng(0).normal(size=(train.shape[1], width)) / train.shape[1] ** 0.5
    return np.maximum((others - train.mean(0)) @ weights.astype(np.float32), 0)


class _Problem(NamedTuple):
    """The intercept is penalised too, or the baseline's perturbed fit might have no mode."""

    model: Family
    prior_scale: float
    rows: Rows
    test: Rows

    @property
    def prior(self) -> IndependentNormal:
        return self.model.prior(self.rows.x.shape[1], self.prior_scale)

    def objective(self, rows: Rows) -> HeadObjective:
        return objective_of(self.model, self.prior, rows)

    def learned(self, proved: bool) -> State[StoredInverse]:
        state, fit = F.learn(self.model, self.rows, prior=self.prior, learner=Mode(proved))
        require_ok(fit.status, "the fit")
        return state

    def accuracy(self, w: Coefficients) -> float:
        head: Any = head_of(self.model)
        guesses = head.log_probabilities(head.predictors(w, self.test)).argmax(0)
        return float((guesses == self.test.y).mean())


class _Outcome(NamedTuple):
    error: float
    seconds: float
    accuracy: float


class WideRecipe(Recipe):
    """It only evaluates, since the methods at the mode have nothing to train."""

    # A stored run that trained a network may name one.
    plug_ins = ("optimizer",)

    reads = (
        *("data.name", "data.path", "data.test_fraction", "data.prior_scale"),
        *("requests.fraction", "requests.count", "requests.seed"),
    )

    def __init__(self, config: Config):
        super().__init__(config)
        assert isinstance(config.recipe, Wide)
        self._settings = config.recipe
        data = read_labelled(str(config.data.path or config.data.name))
        self._name, self._rng = data.name, Split.EVALUATION.rng(config.requests.seed, 0)
        parts = with_test_rows(data, config.data.test_fraction, self._rng)
        parts = with_extractor(parts, self._settings.extractor, config.seed)
        share = max(1, round(config.requests.fraction * len(parts[0].y)))
        self._sizes = self._settings.sizes or [share]
        binary = self._settings.head == "logistic"
        model, features = Logistic() if binary else Softmax(data.n_classes), self._settings.features
        size = model.n_parameters(1 + (features or parts[0].x.shape[1]))
        check_limit(size, MAX_WHOLE_PARAMETERS, "parameters", "use fewer recipe.features")
        check_limit(model.n_outputs, MAX_WHOLE_CLASSES, "classes", "use recipe.head=logistic")
        if max(self._sizes) >= len(parts[0].y):
            raise InputError(f"recipe.sizes must be below the {len(parts[0].y)} rows")

        def encoded(part: Rows) -> Rows:
            x = np.column_stack([np.ones(len(part.y)), embedded(parts[0].x, part.x, features)])
            return Rows.of(x, part.y % 2 if binary else part.y)

        self._problem = _Problem(model, config.data.prior_scale, *map(encoded, parts))

    def prepare(self, folder: RunFolder) -> None:
        if self.config.training.steps or folder.weights.exists():
            warn_of_unused_network(folder.path)

    def restore(self, run: Path) -> None:
        self.prepare(RunFolder(run))

    def report(self) -> Report:
        problem, settings, count = self._problem, self._settings, self.config.requests.count
        n, outcomes = len(problem.rows.y), dict[str, dict[int, list[_Outcome]]]()
        mode = problem.learned(proved=False)
        for size in progress_bar("evaluating", iterable=self._sizes * count):
            index = self._rng.choice(n, size, replace=False)
            for name, outcome in _compared(problem, mode, index).items():
                outcomes.setdefault(name, {}).setdefault(size, []).append(outcome)
        methods: dict[str, MethodRow] = {}
        lines, plotted = list[list[object]](), []
        for name, by_size in outcomes.items():
            medians = {size: np.median(some, axis=0).tolist() for size, some in by_size.items()}
            reads = "retained rows" if name in ("certified_removal", "polish") else "erased rows"
            lines += [[name, reads, size, e, s, f"{a:.4f}"] for size, (e, s, a) in medians.items()]
            plotted.append(Line(name, list(medians), [m[0] for m in medians.values()]))
            errors, seconds, accuracies = np.concatenate(list(by_size.values())).T
            methods[name] = summary("point_error", errors) | {
                "seconds": float(np.median(seconds)),
                "error_test": 1 - float(np.median(accuracies)),
                "reads": reads,
            }
        meaning = "half the squared distance to the refit, in the refit's Hessian"
        headers = ["method", "reads", "erased", "error", "seconds", "test accuracy"]
        caption = f"Medians of {count} requests. The error is {meaning}."
        tables = [ReportTable(caption, headers, lines)]
        verdict = [f"The head has {mode.mean.size} parameters. Its features are not unlearnt."]
        if settings.budget and settings.head == "logistic":
            tables.append(_budget_table(problem, settings.budget, self._rng))
        plot = Plot("The error of the point.", "rows erased", "nats", plotted, True, True)
        described = f"{self._name}: a {settings.head} head at its mode, on {n} rows."
        findings = Findings(described, verdict, tables, [plot])
        return {"methods": methods, "certificates": [], "findings": findings}


def _compared(problem: _Problem, state: State, index: Positions) -> dict[str, _Outcome]:
    model, erased, rest = problem.model, problem.rows.take(index), problem.rows.without(index)
    retained, head = problem.objective(rest), state.curvature.head

    def stepped(method: str) -> Coefficients:
        return head.coefficients(F.unlearn(model, state, erased, unlearner=method)[0].mean)

    def polished(tolerance: float) -> Coefficients:
        start, polish = F.unlearn(model, state, erased)[0], HeadPolish(tolerance=tolerance)
        return head.coefficients(F.repair(model, start, rest, method=polish)[0].mean)

    work: dict[str, Callable[[], Coefficients]]
    work = {name: functools.partial(stepped, name) for name in reversed(STEPS)}
    w = head.coefficients(state.mean)
    work["certified_removal"] = lambda: _removed(w, erased, retained, 0.0)[0]
    work["polish"] = functools.partial(polished, POLISHED)
    refit, outcomes = polished(_REFIT), {}
    for name, run in work.items():
        start = time.perf_counter()
        end, seconds = run(), time.perf_counter() - start
        error = np.nan_to_num(retained.error(end, refit), nan=np.inf)
        outcomes[name] = _Outcome(error, seconds, problem.accuracy(end))
    return outcomes


def _removed(
    w: Coefficients, erased: Rows, retained: HeadObjective, scale: float
) -> tuple[Coefficients, float]:
    """The baseline's bare step. It is not charged for renewing a statistic that it never reads."""
    head = retained.head
    return newton_step(retained, w, -head.gradient(head.predictors(w, erased), erased), scale)


def _budget_table(
    problem: _Problem, settings: BudgetConfig, rng: np.random.Generator
) -> ReportTable:
    """Single rows go until the baseline's budget is spent. Then cubic has as long as that took."""
    rows, test = (
        part._replace(x=part.x / np.linalg.norm(part.x, axis=1, keepdims=True))
        for part in (problem.rows, problem.test)
    )
    problem = _Problem(problem.model, settings.prior_scale, rows, test)
    order = rng.permutation(len(rows.y))[: len(rows.y) // 2]
    objective = problem.objective(rows)
    ours, model = problem.learned(proved=True), problem.model
    first = np.atleast_2d(ours.mean)
    noises = rng.normal(size=(_DRAWS, *first.shape))
    tilted = (replace(objective, tilt=settings.sigma * noise) for noise in noises)
    perturbed = [minimum(own, first, FIT_AIM).w for own in tilted]
    theirs = np.mean(list(map(problem.accuracy, perturbed)))

    def accuracy(w: Coefficients, noise: float) -> float:
        return float(np.mean([problem.accuracy(w + noise * draw) for draw in noises]))

    ladder = 2 ** np.arange(2, -20, -0.25)
    noise = next((s for s in ladder if accuracy(first, s) >= theirs), ladder[-1])

    def stream(remove: Callable[[Rows, HeadObjective], bool], seconds: float) -> tuple[int, float]:
        staying = rows._replace(weight=np.ones(len(rows.y)))
        retained, start, count = problem.objective(staying), time.perf_counter(), 0
        for row in progress_bar("removing", iterable=order):
            staying.weight[row] = 0.0
            if not remove(rows.take([row]), retained) or time.perf_counter() - start > seconds:  # type: ignore[arg-type]
                break
            count += 1
        return count, time.perf_counter() - start

    removed, scale, residual, n_polishes = perturbed[0], residual_scale(objective), 0.0, 0

    def by_baseline(row: Rows, retained: HeadObjective) -> bool:
        nonlocal removed, residual
        removed, more = _removed(removed, row, retained, scale)
        residual += more
        return residual <= budget(settings.sigma, settings.epsilon, settings.delta)

    def within_budget() -> bool:
        kl = ours.proof.kl(ours.mean, objective.penalty, noise) if ours.proof else math.inf
        return gaussian_epsilon(kl, settings.delta) <= settings.epsilon

    def by_cubic(row: Rows, retained: HeadObjective) -> bool:
        nonlocal ours, n_polishes
        ours = F.unlearn(model, ours, row)[0]
        if not within_budget():
            ours, n_polishes = F.repair(model, ours, retained.parts)[0], n_polishes + 1
        return within_budget()

    baseline = stream(by_baseline, math.inf)
    own = stream(by_cubic, baseline[1])
    before, after = (f"{accuracy(w, noise):.4f}" for w in (first, np.atleast_2d(ours.mean)))
    last = f"{problem.accuracy(removed):.4f}"
    return ReportTable(
        f"Removals within epsilon = {settings.epsilon:g} and delta = {settings.delta:g}, on rows "
        "of length 1, up to half of them. The baseline reads the retained rows for each removal, "
        "and cubic for each polish. Its noise is the most that leaves it as accurate at the start.",
        ["method", "removals", "seconds", "noise", "accuracy before", "after", "polishes"],
        [
            ["certified_removal", *baseline, settings.sigma, f"{theirs:.4f}", last, "-"],
            ["cubic", *own, float(noise), before, after, n_polishes],
        ],
    )
