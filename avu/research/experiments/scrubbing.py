"""Train the amortized scrub and repair, and compare them with the baselines and with retraining."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from avu.certificates.certificate import Certificate
from avu.core.archive import read_archive, write_archive
from avu.core.errors import InputError
from avu.core.progress import progress_bar
from avu.core.user_code import load_code
from avu.reports.report import Audits, Report
from avu.research.config import Config, Scrubbing
from avu.research.evaluation.audits import membership_audit
from avu.research.experiments.jobs import Recipe
from avu.research.experiments.run_folder import RunFolder, TrainingRun
from avu.research.experiments.settings import mlp_size
from avu.research.experiments.tracking import Tracker
from avu.research.training.tasks import Split
from avu.scrubbing import baselines
from avu.scrubbing.amortized import AmortizedRepair, AmortizedScrub, Lagrangian
from avu.scrubbing.classifier import Classifier, Sgd
from avu.scrubbing.contest import (
    AUDITS,
    Contest,
    NetworkLaboratory,
    Setting,
    scrub_findings,
    summarise_method,
)
from avu.scrubbing.descent import Budget, untrained_descent
from avu.scrubbing.networks import ConvNet, Mlp
from avu.scrubbing.per_weight import PerWeightLagrangian, PerWeightScrub
from avu.scrubbing.risk import data_free_prior, holdout_certificate, learnt_prior, risk_certificate
from avu.scrubbing.scrubs import Scrub
from avu.scrubbing.tasks import PerWeightSampler, ScrubSampler
from avu.scrubbing.trials import Bench
from avu.tables.arrays import read_labelled, with_test_rows
from avu.unlearners.invariants import Parameters, as_arrays, from_arrays

Chosen = dict[str, tuple[Scrub, Setting]]
# Version 1 holds the per-weight scrub. Version 2 holds a descent for the scrub and for the repair.
_KIND, _VERSION = "scrubber", 2
_MIN_ROWS = 50  # chosen by hand: the fewest that a network is trained on
# A command that resizes the other grids may predate these, so they follow it.
_FOLLOWERS = ("ssd", "neggrad_plus", "scrub_kd")


def tuning_grids(recipe: Scrubbing, methods: list[Scrub]) -> dict[str, list[Setting]]:
    """Every combination of each method's values. All methods must have equally many."""
    grids, keys = {}, {method.name: method.keys for method in methods if method.keys}
    for name, axes in recipe.tuning.items():
        lists = {key: v if isinstance(v, list) else [v] for key, v in (axes or {}).items()}
        if not all(isinstance(v, int | float) and v > 0 for v in itertools.chain(*lists.values())):
            raise InputError(f"the values under recipe.tuning.{name} must be positive numbers")
        if not lists:
            continue
        if name not in keys:
            raise InputError(f"recipe.tuning names an unknown method, {name!r}")
        if missing := [key for key in keys[name] if not lists.get(key)]:
            raise InputError(f"recipe.tuning.{name} needs values of {missing[0]}")
        combinations = itertools.product(*lists.values())
        grids[name] = [dict(zip(lists, values, strict=True)) for values in combinations]
    if AmortizedScrub.name not in grids:
        raise InputError(f"recipe.tuning.{AmortizedScrub.name} needs values of lambda")
    sizes, budget = {name: len(grid) for name, grid in grids.items()}, len(grids["amortized_scrub"])
    if any(size != budget for name, size in sizes.items() if name not in _FOLLOWERS):
        raise InputError(
            f"each method must be tuned on the same number of settings, but they have {sizes}"
        )
    for name, size in sizes.items():
        spaced = np.unique((np.arange(budget) + 0.5) * size // budget).astype(int)
        grids[name] = [grids[name][i] for i in spaced]
    return grids


def _factory(recipe: Scrubbing, shape: tuple[int, ...]) -> Callable[..., Any]:
    if recipe.module:
        return load_code(recipe.module)
    if not recipe.channels:
        return functools.partial(Mlp, hidden=recipe.hidden)
    return functools.partial(
        ConvNet, shape=shape, hidden=recipe.hidden, channels=recipe.channels, dropout=recipe.dropout
    )


class ScrubbingRecipe(Recipe):
    plug_ins = ("optimizer",)

    def __init__(self, config: Config):
        super().__init__(config)
        recipe = config.recipe
        assert isinstance(recipe, Scrubbing)
        data = read_labelled(str(config.data.path or config.data.name))
        rng = Split.EVALUATION.rng(config.requests.seed, 0)
        rows, self._test = with_test_rows(data, config.data.test_fraction, rng)
        count = int(recipe.pool_fraction * len(rows.y))
        if min(count, len(rows.y) - count) < _MIN_ROWS:
            raise InputError(
                f"{data.name} is too small: the pool and the evaluation each need {_MIN_ROWS} rows"
            )
        # The scrubs are trained and tuned on the pool, and evaluated on the other rows.
        self._pool, self._rows = rows.take(slice(count)), rows.take(slice(count, None))
        model = Classifier(_factory(recipe, data.shape), rows.x.shape[1], data.n_classes)
        model.dense  # noqa: B018 - runs the module on shapes, so that a bad one is refused now
        learner = Sgd(model, **recipe.sgd.model_dump())
        self._bench = Bench(learner, recipe.statistic, config.requests.fraction)
        self._name, self._recipe, size = data.name, recipe, mlp_size(config)
        self._parameters: Parameters = (
            {kind.name: untrained_descent(*size, config.seed) for kind, _ in self._budgets(0)}
            if recipe.descent
            else PerWeightScrub.untrained(*size, config.seed).parameters
        )
        self._version = _VERSION if recipe.descent else 1
        self._grids = tuning_grids(recipe, self._methods(0))
        # Some of the pool stays out of each task, so that tasks differ and tuning has test rows.
        self._task_rows = min(len(self._rows.y), int(0.85 * len(self._pool.y)))
        # A smaller table gets more epochs, so that its networks converge as far as the evaluated.
        self._stretch = len(self._rows.y) / self._task_rows if recipe.descent else 1
        longer = replace(learner, epochs=round(self._stretch * learner.epochs))
        self._practice = replace(self._bench, learner=longer)

    def prepare(self, folder: RunFolder) -> None:
        config, recipe, bench, pool = self.config, self._recipe, self._practice, self._pool
        lambdas = [setting["lambda"] for setting in self._grids[AmortizedScrub.name]]
        sampler = ScrubSampler if recipe.descent else PerWeightSampler
        tasks = sampler(bench, pool, self._task_rows, recipe.kinds, lambdas, recipe.batch)
        budgets = self._budgets(self._task_rows)
        objective = (
            Lagrangian(budgets, recipe.descent.caution) if recipe.descent else PerWeightLagrangian()
        )
        samplers = [tasks] * config.training.threads
        self._run = TrainingRun(config, samplers, objective, self._parameters, folder)

    def train(self, folder: RunFolder, tracker: Tracker) -> None:
        self._parameters = self._run.finish(tracker)
        write_archive(folder.weights, _KIND, self._version, {}, as_arrays(self._parameters))
        tracker.log_weights(folder.weights)

    def restore(self, run: Path) -> None:
        header, arrays = read_archive(path := RunFolder(run).weights, _KIND, _VERSION)
        if header["version"] != self._version:
            raise InputError(f"{path} was trained with another recipe.descent; train it again")
        self._parameters = from_arrays(arrays)

    def _budgets(self, n_rows: int) -> tuple[tuple[type[AmortizedScrub], Budget], ...]:
        if not (descent := self._recipe.descent):
            return ()
        costs = (AmortizedScrub, descent.scrub_cost), (AmortizedRepair, descent.repair_cost)
        return tuple((kind, Budget(descent.steps, cost, n_rows)) for kind, cost in costs)

    def _methods(self, n_rows: int) -> list[Scrub]:
        """For a table of so many rows."""
        share = self._recipe.descent.repair_cost if self._recipe.descent else 0.1
        own: list[Scrub] = [
            kind(self._parameters[kind.name], budget) for kind, budget in self._budgets(n_rows)
        ]
        return [*baselines.within(share), *(own or [PerWeightScrub(self._parameters)])]

    def report(self) -> Report:
        rows, settings, kinds = self._rows, self.config.evaluation, self._recipe.kinds
        rng = Split.EVALUATION.rng(self.config.requests.seed, 1)
        chosen = {kind: self._tune(kind) for kind in progress_bar("tuning", iterable=kinds)}
        results: dict[str, Any] = defaultdict(lambda: defaultdict(list))
        sweeps, figures = {}, []
        for kind in progress_bar("evaluating", iterable=kinds * self.config.requests.count):
            contest = Contest(self._bench, rows, self._test, kind, self._recipe.members, rng)
            for name, (method, setting) in {**chosen[kind], "retrain": (None, {})}.items():
                results[name][kind].append(contest.read_out(method, setting))
            if kind not in sweeps:
                sweeps[kind] = self._sweep(contest, chosen[kind])
                if kind == "uniform" and settings.certificates:
                    figures = self._certify(contest, chosen[kind], rng)
        audits: Audits = {}
        if trials := settings.audit_trials:
            for kind in dict.fromkeys(["mislabelled", *kinds]):
                attacked = chosen.get(kind, chosen[kinds[0]])
                laboratory = NetworkLaboratory(self._bench, rows, attacked, rng)
                audit = membership_audit(laboratory, trials, settings.shadow_fits, rng, kind)
                audits[AUDITS[kind]] = audit  # type: ignore[literal-required]
        reads = {name: method.reads for name, (method, _) in chosen[kinds[0]].items()}
        methods: dict[str, Any] = {name: summarise_method(row) for name, row in results.items()}
        for name, row in methods.items():
            row["reads"] = reads.get(name, "all the retained rows")
            row["settings"] = {kind: chosen[kind][name][1] for kind in kinds if name in reads}
        report = Report(methods=methods, certificates=figures, lambda_sweep=sweeps, audits=audits)
        description = (
            f"{self._name}: ensembles of {self._recipe.members} networks with "
            f"{self._bench.learner.model.size} weights, trained on {len(rows.y)} rows. "
            f"T(D) is the {self._bench.statistic} Fisher and the summed gradient. Each method is "
            f"tuned on {len(self._grids[AmortizedScrub.name])} settings for each kind of request. "
            f"Training and tuning use {len(self._pool.y)} other rows."
        )
        return report | {"findings": scrub_findings(description, report)}

    def _tune(self, kind: str) -> Chosen:
        """The settings with the lowest predictive KL, on rows that the evaluation never uses."""
        rng, pool = Split.CALIBRATION.rng(self.config.seed, *kind.encode()), self._pool
        parts = pool.take(slice(self._task_rows)), pool.take(slice(self._task_rows, None))
        contest = Contest(self._practice, *parts, kind, self._recipe.members, rng)

        def best(method: Scrub) -> Setting:
            def score(setting: Setting) -> float:
                if "epochs" in setting:
                    setting = setting | {"epochs": round(self._stretch * setting["epochs"])}
                return contest.scores(contest.scrubbed(method, setting))["predictive_kl"]

            grid = self._grids.get(method.name, [{}])
            return min(grid, key=score) if grid[1:] else grid[0]

        pairs = zip(self._methods(self._task_rows), self._methods(len(self._rows.y)), strict=True)
        return {
            method.name: (method, best(tuned))
            for tuned, method in pairs
            if method.name in self._grids or not method.keys
        }

    def _sweep(self, contest: Contest, chosen: Chosen) -> dict[str, dict[str, list[float]]]:
        lambdas, sweeps = self._recipe.sweep, {}
        for name, (method, setting) in chosen.items():
            if "lambda" in setting:
                settings = ({**setting, "lambda": value} for value in lambdas)
                scores = [contest.scores(contest.scrubbed(method, each)) for each in settings]
                sweeps[name] = {"lambda": lambdas}
                for key in ("information", "loss_retained", "predictive_kl"):
                    sweeps[name][key] = [row[key] for row in scores]
        return sweeps

    def _certify(
        self, contest: Contest, chosen: Chosen, rng: np.random.Generator
    ) -> list[Certificate]:
        confidence, trial = self.config.evaluation.confidence, contest.trial
        bounds = [contest.bound(m, s, confidence) for m, s in chosen.values() if "lambda" in s]
        method, setting = chosen[AmortizedScrub.name]
        weights = np.asarray(contest.scrubbed(method, setting).mean)[0]
        origin, kept = np.asarray(trial.known.origin)[0], np.flatnonzero(trial.retained.weight)
        learnt = learnt_prior(self._bench, trial.retained, self._pool, trial.seeds[:1], rng)
        for name, prior in (
            ("risk_data_free_prior", data_free_prior(origin, trial.rows.take(kept))),
            ("risk_learnt_prior", learnt),
        ):
            parts = contest.model, weights, prior, contest.test
            bounds.append(risk_certificate(name, method.name, *parts, confidence, rng))
        return [
            *bounds,
            holdout_certificate(method.name, contest.model, weights, contest.test, confidence),
        ]
