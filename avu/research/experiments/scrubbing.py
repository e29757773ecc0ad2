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
from avu.learners.sgd import Sgd
from avu.migrations import scrubber
from avu.models.architectures import ConvNet, Mlp
from avu.models.neural import NeuralClassifier
from avu.reports.report import Audits, Report
from avu.research.config import Config, Scrubbing
from avu.research.evaluation.audits import membership_audit
from avu.research.experiments.jobs import Recipe
from avu.research.experiments.run_folder import RunFolder, TrainingRun
from avu.research.experiments.settings import mlp_size
from avu.research.experiments.tracking import Tracker
from avu.research.neural import risk
from avu.research.neural.comparison import Comparison, NetworkAuditSetup, method_row
from avu.research.neural.findings import AUDITS, scrub_findings
from avu.research.neural.training import Lagrangian, ScrubSampler
from avu.research.neural.trials import ScrubMethod, TrialSetup
from avu.research.training.tasks import Split
from avu.tables.arrays import read_labelled, with_test_rows
from avu.unlearners.invariants import as_arrays, from_arrays
from avu.unlearners.scrubs.baselines import baselines
from avu.unlearners.scrubs.descent import (
    AmortizedRepair,
    AmortizedScrub,
    DescentBudget,
    untrained_descent,
)

_MIN_ROWS = 50  # chosen by hand: the fewest that a network is trained on


def tuning_grids(recipe: Scrubbing, methods: list[ScrubMethod]) -> dict[str, list[dict[str, Any]]]:
    """Lists the settings that each method is tuned on.

    Args:
        recipe: Its `tuning` has the values to try. It calls the field `lambda_` "lambda".
        methods: All that it may name.

    Returns:
        Every combination of each method's values, by the method's name.

    Raises:
        InputError: Unless all have equally many, since more tuning would be an advantage.
    """
    grids, fields = {}, {method.name: method.tuned for method in methods if method.tuned}
    for name, axes in recipe.tuning.items():
        if not axes:
            continue
        if name not in fields:
            raise InputError(f"recipe.tuning names an unknown method, {name!r}")
        keys = {field.rstrip("_"): field for field in fields[name]}
        if set(axes) != set(keys) or not all(axes.values()):
            raise InputError(f"recipe.tuning.{name} needs values of exactly {', '.join(keys)}")
        named, combinations = [keys[key] for key in axes], itertools.product(*axes.values())
        grids[name] = [dict(zip(named, values, strict=True)) for values in combinations]
    if AmortizedScrub.name not in grids:
        raise InputError(f"recipe.tuning.{AmortizedScrub.name} needs values of lambda")
    if len(set((sizes := {name: len(grid) for name, grid in grids.items()}).values())) > 1:
        raise InputError(
            f"each method must be tuned on the same number of settings, but they have {sizes}; "
            "a baseline whose tuning is null is left out"
        )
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
    """Trains the amortized methods and tunes all on a pool of rows, and evaluates on the others."""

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
        self._pool, self._rows = rows.take(slice(count)), rows.take(slice(count, None))
        model = NeuralClassifier(_factory(recipe, data.shape), rows.x.shape[1], data.n_classes)
        model.dense  # noqa: B018 - runs the module on shapes, so that a bad one is refused now
        sgd = recipe.sgd
        learner = Sgd(sgd.epochs, sgd.batch, sgd.learning_rate, recipe.statistic == "kronecker")
        self._setup = TrialSetup(model, learner, sgd.decay, config.requests.fraction)
        self._name, self._recipe = data.name, recipe
        untrained = untrained_descent(*mlp_size(config), config.seed)
        self._parameters = dict.fromkeys((AmortizedScrub.name, AmortizedRepair.name), untrained)
        self._grids = tuning_grids(recipe, self._methods(learner, 0))
        # Some of the pool stays out of each task, so that tasks differ and tuning has test rows.
        self._task_rows = min(len(self._rows.y), int(0.85 * len(self._pool.y)))
        # A smaller table gets more epochs, so that its networks converge as far as the evaluated.
        self._stretch = len(self._rows.y) / self._task_rows
        longer = replace(learner, epochs=round(self._stretch * learner.epochs))
        self._practice = replace(self._setup, learner=longer)

    def prepare(self, folder: RunFolder) -> None:
        config, recipe, setup, n = self.config, self._recipe, self._practice, self._task_rows
        lambdas = [setting["lambda_"] for setting in self._grids[AmortizedScrub.name]]
        tasks = ScrubSampler(setup, self._pool, n, recipe.kinds, lambdas, recipe.batch)
        budgets = tuple((own.name, own.budget) for own in self._amortized(setup.learner, n))
        objective = Lagrangian(budgets, recipe.descent.caution)
        samplers = [tasks] * config.training.threads
        self._run = TrainingRun(config, samplers, objective, self._parameters, folder)

    def train(self, folder: RunFolder, tracker: Tracker) -> None:
        self._parameters = self._run.finish(tracker)
        write_archive(folder.weights, "scrubber", scrubber.VERSION, {}, as_arrays(self._parameters))
        tracker.log_weights(folder.weights)

    def restore(self, run: Path) -> None:
        stored = read_archive(RunFolder(run).weights, "scrubber", scrubber.VERSION)
        self._parameters = from_arrays(scrubber.upgraded(*stored, as_arrays(self._parameters)))

    def _amortized(self, learner: Sgd, n_rows: int) -> list[AmortizedScrub | AmortizedRepair]:
        descent = self._recipe.descent
        costs = (AmortizedScrub, descent.scrub_cost), (AmortizedRepair, descent.repair_cost)
        return [
            kind(self._parameters[kind.name], DescentBudget(learner, descent.steps, cost, n_rows))
            for kind, cost in costs
        ]

    def _methods(self, learner: Sgd, n_rows: int) -> list[ScrubMethod]:
        """Every method, for networks that this learner trained on so many rows."""
        share = self._recipe.descent.repair_cost
        return [*baselines(learner, share), *self._amortized(learner, n_rows)]

    def report(self) -> Report:
        rows, settings, kinds = self._rows, self.config.evaluation, self._recipe.kinds
        rng = Split.EVALUATION.rng(self.config.requests.seed, 1)
        chosen = {kind: self._tune(kind) for kind in progress_bar("tuning", iterable=kinds)}
        results: dict[str, Any] = defaultdict(lambda: defaultdict(list))
        sweeps, figures = {}, []
        for kind in progress_bar("evaluating", iterable=kinds * self.config.requests.count):
            comparison = Comparison(self._setup, rows, self._test, kind, self._recipe.members, rng)
            for name, method in {**chosen[kind], "retrain": None}.items():
                results[name][kind].append(comparison.read_out(method))
            if kind not in sweeps:
                noisy = {name: m for name, m in chosen[kind].items() if "lambda_" in m.tuned}
                sweeps[kind] = {name: self._sweep(comparison, m) for name, m in noisy.items()}
                if kind == "uniform" and settings.certificates:
                    figures = [comparison.bound(m, settings.confidence) for m in noisy.values()]
                    figures += self._risks(comparison, noisy[AmortizedScrub.name], rng)
        audits: Audits = {}
        if trials := settings.audit_trials:
            for kind in dict.fromkeys(["mislabelled", *kinds]):
                setup = NetworkAuditSetup(
                    self._setup, rows, chosen.get(kind, chosen[kinds[0]]), rng
                )
                audit = membership_audit(setup, trials, settings.shadow_fits, rng, kind)
                audits[AUDITS[kind]] = audit  # type: ignore[literal-required]
        methods: dict[str, Any] = {name: method_row(row) for name, row in results.items()}
        methods["retrain"] |= {"reads": "all the retained rows", "settings": {}}
        for kind in kinds:
            for name, own in chosen[kind].items():
                setting = {field.rstrip("_"): getattr(own, field) for field in own.tuned}
                methods[name].setdefault("settings", {})[kind] = setting
                methods[name]["reads"] = own.reads
        report = Report(methods=methods, certificates=figures, lambda_sweep=sweeps, audits=audits)
        description = (
            f"{self._name}: ensembles of {self._recipe.members} networks with "
            f"{comparison.retrained.shape[1]} weights, trained on {len(rows.y)} rows. "
            f"T(D) is the {self._recipe.statistic} Fisher and the summed gradient. Each method is "
            f"tuned on {len(self._grids[AmortizedScrub.name])} settings for each kind of request. "
            f"Training and tuning use {len(self._pool.y)} other rows."
        )
        return report | {"findings": scrub_findings(description, report)}

    def _tune(self, kind: str) -> dict[str, ScrubMethod]:
        """The settings with the lowest predictive KL, on rows that the evaluation never uses."""
        rng, n = Split.CALIBRATION.rng(self.config.seed, *kind.encode()), self._task_rows
        parts = self._pool.take(slice(n)), self._pool.take(slice(n, None))
        comparison = Comparison(self._practice, *parts, kind, self._recipe.members, rng)
        practice = {method.name: method for method in self._methods(self._practice.learner, n)}

        def score(name: str, setting: dict[str, Any]) -> float:
            if "epochs" in setting:
                setting = setting | {"epochs": round(self._stretch * setting["epochs"])}
            scrubbed = comparison.scrubbed(practice[name].replace(**setting))
            return comparison.scores(*scrubbed)["predictive_kl"]

        def best(name: str) -> dict[str, Any]:
            grid = self._grids.get(name, [{}])
            return min(grid, key=functools.partial(score, name)) if grid[1:] else grid[0]

        return {
            method.name: method.replace(**best(method.name))
            for method in self._methods(self._setup.learner, len(self._rows.y))
            if method.name in self._grids or not method.tuned
        }

    def _sweep(self, comparison: Comparison, method: ScrubMethod) -> dict[str, list[float]]:
        lambdas, keys = self._recipe.sweep, ("information", "loss_retained", "predictive_kl")
        each = (comparison.scrubbed(method.replace(lambda_=value)) for value in lambdas)
        scores = [comparison.scores(*scrubbed) for scrubbed in each]
        return {"lambda": lambdas} | {key: [row[key] for row in scores] for key in keys}

    def _risks(
        self, comparison: Comparison, method: ScrubMethod, rng: np.random.Generator
    ) -> list[Certificate]:
        """Bounds on the error rate of the first network that the method scrubs."""
        confidence, trial = self.config.evaluation.confidence, comparison.trial
        network = method.name, comparison.model, np.asarray(comparison.scrubbed(method)[0].mean)[0]
        origin, kept = np.asarray(trial.states.prior.mean)[0], np.flatnonzero(trial.retained.weight)
        plain = risk.data_free_prior(origin, trial.rows.take(kept))
        learnt = risk.learnt_prior(self._setup, trial.retained, self._pool, trial.seeds[:1], rng)
        bounds = [
            risk.risk_certificate(name, *network, prior, self._test, confidence, rng)
            for name, prior in (("risk_data_free_prior", plain), ("risk_learnt_prior", learnt))
        ]
        return [*bounds, risk.holdout_certificate(*network, self._test, confidence)]
