"""A wide head at its mode: each method against the refit, and how many removals fit in a budget."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from avu.core.arrays import Design, Positions
from avu.core.errors import InputError
from avu.core.progress import progress_bar
from avu.core.rows import CHUNK, Rows
from avu.mode import point
from avu.mode.certified_removal import CertifiedRemoval, budget
from avu.mode.descent import Objective
from avu.mode.heads import Classifier, Coefficients
from avu.mode.old_runs import warn_of_unused_network
from avu.mode.penalty import penalty_of
from avu.mode.point import Mode
from avu.mode.proof import FIT_AIM, gaussian_epsilon
from avu.reports.report import Findings, Line, MethodRow, Plot, Report, ReportTable, summary
from avu.research.config import BudgetConfig, Config, Wide
from avu.research.evaluation.datasets import with_extractor
from avu.research.experiments.jobs import Recipe
from avu.research.experiments.run_folder import RunFolder
from avu.research.training.tasks import Split
from avu.tables.arrays import read_labelled, with_test_rows
from avu.tables.table import check_limit

_POLISHED, _REFIT = 1e-8, 1e-16  # nats
# How many draws of its noise a method's accuracy is averaged over.
_DRAWS = 8


def embedded(train: Design, others: Design, width: int | None) -> Design:
    """Random ReLU features of the centred inputs, or with no `width` the inputs themselves."""
    if width is None:
        return others
    weights = np.random.default_rng(0).normal(size=(train.shape[1], width)) / train.shape[1] ** 0.5
    return np.maximum((others - train.mean(0)) @ weights.astype(np.float32), 0)


class _Problem(NamedTuple):
    head: Classifier
    prior_scale: float
    rows: Rows
    test: Rows

    def objective(self, rows: Rows) -> Objective:
        """The intercept is penalised too, or the baseline's perturbed fit might have no mode."""
        penalty = penalty_of(rows.x.shape[1], self.prior_scale, self.prior_scale)
        return Objective(self.head, penalty, rows.pieces(CHUNK))

    def accuracy(self, w: Coefficients) -> float:
        chosen = self.head.log_probabilities(self.head.predictors(w, self.test)).argmax(0)
        return float((chosen == self.test.y).mean())


class _Outcome(NamedTuple):
    error: float
    seconds: float
    accuracy: float


class WideRecipe(Recipe):
    """It only evaluates, since the methods at the mode have nothing to train."""

    # A stored run that trained a network may name one.
    plug_ins = ("optimizer",)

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
        head, features = Classifier(None if binary else data.n_classes), self._settings.features
        size = len(head.outputs) * (1 + (features or parts[0].x.shape[1]))
        check_limit(size, point.MAX_PARAMETERS, "parameters", "use fewer recipe.features")
        if max(self._sizes) >= len(parts[0].y):
            raise InputError(f"recipe.sizes must be below the {len(parts[0].y)} rows")
        rows, test = (
            Rows.of(
                np.column_stack([np.ones(len(part.y)), embedded(parts[0].x, part.x, features)]),
                part.y % 2 if binary else part.y,
            )
            for part in parts
        )
        self._problem = _Problem(head, config.data.prior_scale, rows, test)

    def prepare(self, folder: RunFolder) -> None:
        if self.config.training.steps or folder.weights.exists():
            warn_of_unused_network(folder.path)

    def restore(self, run: Path) -> None:
        self.prepare(RunFolder(run))

    def report(self) -> Report:
        problem, settings, count = self._problem, self._settings, self.config.requests.count
        n, outcomes = len(problem.rows.y), dict[str, dict[int, list[_Outcome]]]()
        mode = point.learn(problem.objective(problem.rows), proved=False)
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
        tables = [
            ReportTable(f"Medians of {count} requests. The error is {meaning}.", headers, lines)
        ]
        verdict = [f"The head has {mode.mean.size} parameters. Its features are not unlearnt."]
        if settings.budget and settings.head == "logistic":
            tables.append(_budget_table(problem, settings.budget, self._rng))
        plot = Plot("The error of the point.", "rows erased", "nats", plotted, True, True)
        described = f"{self._name}: a {settings.head} head at its mode, on {n} rows."
        findings = Findings(described, verdict, tables, [plot])
        return {"methods": methods, "certificates": [], "findings": findings}


def _compared(problem: _Problem, mode: Mode, index: Positions) -> dict[str, _Outcome]:
    erased, retained = problem.rows.take(index), problem.objective(problem.rows.without(index))

    def unlearnt(method: str = "cubic") -> Mode:
        return point.unlearn(mode, erased, method)[0]

    work: dict[str, Callable[[], Coefficients]] = {
        name: lambda name=name: unlearnt(name).w  # type: ignore[misc]
        for name in reversed(point.METHODS)
    }
    work["certified_removal"] = lambda: CertifiedRemoval(mode.w, 0).without(erased, retained).w
    work["polish"] = lambda: point.polish(unlearnt(), retained, _POLISHED)[0].w
    refit, outcomes = point.polish(unlearnt(), retained, _REFIT)[0].w, {}
    for name, run in work.items():
        start = time.perf_counter()
        w, seconds = run(), time.perf_counter() - start
        error = np.nan_to_num(retained.error(w, refit), nan=np.inf)
        outcomes[name] = _Outcome(error, seconds, problem.accuracy(w))
    return outcomes


def _budget_table(
    problem: _Problem, settings: BudgetConfig, rng: np.random.Generator
) -> ReportTable:
    """Single rows go until the baseline's budget is spent. Then cubic has as long as that took."""
    rows, test = (
        part._replace(x=part.x / np.linalg.norm(part.x, axis=1, keepdims=True))
        for part in (problem.rows, problem.test)
    )
    problem = _Problem(problem.head, settings.prior_scale, rows, test)
    order = rng.permutation(len(rows.y))[: len(rows.y) // 2]
    objective = problem.objective(rows)
    mode = point.learn(objective, proved=True)
    noises = rng.normal(size=(_DRAWS, *mode.w.shape))
    perturbed = [
        replace(objective, tilt=settings.sigma * noise).minimum(mode.w, FIT_AIM).w
        for noise in noises
    ]
    theirs = np.mean(list(map(problem.accuracy, perturbed)))

    def accuracy(w: Coefficients, noise: float) -> float:
        return float(np.mean([problem.accuracy(w + noise * draw) for draw in noises]))

    ladder = 2 ** np.arange(2, -20, -0.25)
    noise = next((s for s in ladder if accuracy(mode.w, s) >= theirs), ladder[-1])

    def stream(remove: Callable[[Rows, Objective], bool], seconds: float) -> tuple[int, float]:
        staying = rows._replace(weight=np.ones(len(rows.y)))
        retained, start, count = problem.objective(staying), time.perf_counter(), 0
        for row in progress_bar("removing", iterable=order):
            staying.weight[row] = 0.0
            if not remove(rows.take([row]), retained) or time.perf_counter() - start > seconds:  # type: ignore[arg-type]
                break
            count += 1
        return count, time.perf_counter() - start

    removal, ours, n_polishes = CertifiedRemoval.of(objective, perturbed[0]), mode, 0

    def by_baseline(row: Rows, retained: Objective) -> bool:
        nonlocal removal
        removal = removal.without(row, retained)
        return removal.residual <= budget(settings.sigma, settings.epsilon, settings.delta)

    def by_cubic(row: Rows, retained: Objective) -> bool:
        nonlocal ours, n_polishes
        ours = point.unlearn(ours, row)[0]
        if gaussian_epsilon(ours.kl_bound(noise), settings.delta) > settings.epsilon:
            ours, n_polishes = point.polish(ours, retained, _POLISHED)[0], n_polishes + 1
        return gaussian_epsilon(ours.kl_bound(noise), settings.delta) <= settings.epsilon

    baseline = stream(by_baseline, math.inf)
    own = stream(by_cubic, baseline[1])
    before, after = (f"{accuracy(state.w, noise):.4f}" for state in (mode, ours))
    last = f"{problem.accuracy(removal.w):.4f}"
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
