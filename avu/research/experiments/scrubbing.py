"""Train the amortized scrub and repair, and compare them with the baselines and with retraining."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from avu.certificates.certificate import Certificate
from avu.core.archive import read_archive, write_archive
from avu.core.errors import InputError
from avu.core.progress import progress_bar
from avu.core.user_code import load_code, resolve
from avu.learners.sgd import Sgd
from avu.migrations import scrubber
from avu.models.architectures import ConvNet, Mlp
from avu.models.neural import NeuralClassifier
from avu.reports.report import Audits, Report
from avu.research.config import Config, Scrubbing
from avu.research.evaluation.audits import membership_audit
from avu.research.experiments.jobs import Recipe
from avu.research.experiments.own_code import code_digest
from avu.research.experiments.run_folder import RunFolder, TrainingRun
from avu.research.experiments.settings import checked, first_among, mlp_size
from avu.research.experiments.tracking import Tracker
from avu.research.neural import risk, tuning
from avu.research.neural.budgets import FEWEST_STEPS, budgets
from avu.research.neural.comparison import Comparison, NetworkAuditSetup
from avu.research.neural.findings import AUDITS, COLUMNS, scrub_findings
from avu.research.neural.results import Metric, Results
from avu.research.neural.training import Lagrangian, ScrubSampler
from avu.research.neural.trials import TrialSetup, new_seeds
from avu.research.training.tasks import Split
from avu.tables.arrays import read_labelled, with_test_rows
from avu.unlearners.invariants import as_arrays, from_arrays
from avu.unlearners.scrubs.baselines import baselines
from avu.unlearners.scrubs.descent import AmortizedRepair, AmortizedScrub, untrained_descent
from avu.unlearners.scrubs.scrub import Scrub

# Chosen by hand: the fewest rows that a network is trained on, the most networks that tuning and
# the sweep over lambda use, and the share of the pool that one task may take.
_MIN_ROWS, _TUNING_MEMBERS, _TASK_SHARE = 50, 12, 0.86
_SCRUB, _REPAIR, _UNTRAINED = AmortizedScrub.name, AmortizedRepair.name, "untrained_scrub"
_MARGINS_VERSION = 1
# What decides which rows are in the pool, and what decides how long a step takes.
_SPLIT = "recipe.split_seed", "recipe.pool_fraction", "recipe.rows", "data.test_fraction"
_TIMED = "data", *(f"recipe.{key}" for key in ("module", "hidden", "channels", "sgd", "descent"))


def _factory(recipe: Scrubbing, shape: tuple[int, ...]) -> Callable[..., Any]:
    if recipe.module:
        return load_code(recipe.module)
    if not recipe.channels:
        return functools.partial(Mlp, hidden=recipe.hidden)
    return functools.partial(
        ConvNet, shape=shape, hidden=recipe.hidden, channels=recipe.channels, dropout=recipe.dropout
    )


def _own_methods(config: Config, taken: set[str]) -> dict[str, Scrub]:
    methods = {name: part.build() for name, part in config.method.items() if part}
    for name, method in methods.items():
        if not isinstance(method, Scrub):
            raise InputError(f"the _target_ of method.{name} must be a subclass of avu.Scrub")
        if name in taken:
            raise InputError(f"there is already a method called {name}; choose another name")
    return methods


def _own_metrics(config: Config) -> dict[str, Metric]:
    metrics: dict[str, Metric] = {}
    for name, part in config.metric.items():
        if name in COLUMNS or name.startswith(("klom", "predictive_kl", "information", "loss_")):
            raise InputError(f"there is already a figure called {name}; choose another name")
        if part:
            metrics[name] = functools.partial(resolve(part.target), **part.model_extra or {})
            try:
                inspect.signature(metrics[name]).bind(None)
            except (TypeError, ValueError) as error:
                given = ", ".join(["the margins", *(part.model_extra or ())])
                raise InputError(f"the function of metric.{name} does not take {given}") from error
    return metrics


class ScrubbingRecipe(Recipe):
    """Trains the amortized methods and tunes all on a pool of rows, and evaluates on the others."""

    plug_ins = ("optimizer",)
    reads = (
        *("network.width", "network.depth", "optimizer", "training", "method", "metric"),
        *("data.name", "data.path", "data.test_fraction"),
        *("requests.fraction", "requests.count", "requests.seed"),
        *("evaluation.confidence", "evaluation.certificates"),
        *("evaluation.audit_trials", "evaluation.shadow_fits"),
    )

    def __init__(self, config: Config):
        super().__init__(config)
        recipe = config.recipe
        assert isinstance(recipe, Scrubbing)
        data = read_labelled(str(config.data.path or config.data.name))
        rng = Split.EVALUATION.rng(recipe.split_seed, 0)
        rows, self._test = with_test_rows(data, config.data.test_fraction, rng)
        count = int(recipe.pool_fraction * len(rows.y))
        self._pool, self._rows = rows.take(slice(count)), rows.take(slice(count, None))
        if recipe.rows:
            self._rows = self._rows.take(slice(recipe.rows))
            self._test = self._test.take(slice(max(recipe.rows // 5, 1000)))
        if min(count, len(self._rows.y)) < _MIN_ROWS:
            raise InputError(
                f"{data.name} is too small: the pool and the evaluation each need {_MIN_ROWS} rows"
            )
        model = NeuralClassifier(_factory(recipe, data.shape), rows.x.shape[1], data.n_classes)
        model.dense  # noqa: B018 - runs the module on shapes, so that a bad one is refused now
        sgd, folder = recipe.sgd, jax.process_count() == 1 and config.evaluation.cache_dir
        learner = Sgd(sgd.epochs, sgd.batch, sgd.learning_rate, recipe.statistic == "kronecker")
        module = recipe.module, recipe.hidden, recipe.channels, recipe.dropout, data.shape
        cache = (Path(folder), repr((module, code_digest(config)))) if folder else None
        self._setup = TrialSetup(model, learner, sgd.decay, config.requests.fraction, cache)
        self._name, self._recipe = data.name, recipe
        self._untrained = untrained_descent(*mlp_size(config), config.seed)
        self._parameters = dict.fromkeys((_SCRUB, _REPAIR), self._untrained)
        built_in = self._built_in(learner)
        self._own, self._metrics = (
            _own_methods(config, {*built_in, "retrain"}),
            _own_metrics(config),
        )
        given = {_UNTRAINED: recipe.tuning.get(_SCRUB), _REPAIR: recipe.tuning.get(_SCRUB)}
        fixed = {name: part.model_extra or {} for name, part in config.method.items() if part}
        self._grids = tuning.grids_of(given | recipe.tuning, built_in, self._own, fixed)
        timed = {name for name, own in self._methods(learner).items() if own.iterative}
        if unknown := set(recipe.steps) - (timed - {_UNTRAINED}) - set(built_in):
            raise InputError(f"recipe.steps names {unknown.pop()!r}, which is no iterative method")
        # Some of the pool stays out of each task, so that tasks differ and tuning has test rows.
        self._task_rows = min(len(self._rows.y), int(_TASK_SHARE * len(self._pool.y)))
        # A smaller table gets more epochs, so that its networks converge as far as the evaluated.
        longer = round(learner.epochs * len(self._rows.y) / self._task_rows)
        self._practice = replace(self._setup, learner=replace(learner, epochs=longer))

    def unread(self) -> tuple[str, ...]:
        if self._recipe.module:
            return "recipe.hidden", "recipe.channels", "recipe.dropout"
        return () if self._recipe.channels else ("recipe.dropout",)

    def _built_in(self, learner: Sgd) -> dict[str, Scrub]:
        methods = {method.name: method for method in baselines(learner)}
        return methods | {
            _UNTRAINED: AmortizedScrub(self._untrained, learner),
            _SCRUB: AmortizedScrub(self._parameters[_SCRUB], learner),
            _REPAIR: AmortizedRepair(self._parameters[_REPAIR], learner),
        }

    def _methods(self, learner: Sgd) -> dict[str, Scrub]:
        """Every method that takes part, with its steps, for networks that this learner trained."""
        steps = self._recipe.steps | {_UNTRAINED: self._recipe.steps.get(_SCRUB, 0)}
        return {
            name: method.replace(budget=steps.get(name) or method.budget)
            for name, method in (self._built_in(learner) | self._own).items()
            if name in self._grids
        }

    def _set_steps(self, known: dict[str, int]) -> None:
        """Times the methods whose steps are not known, and puts all the steps into the config."""
        setup, descent, rng = self._setup, self._recipe.descent, np.random.default_rng(0)
        methods = {k: v for k, v in self._methods(setup.learner).items() if k != _UNTRAINED}
        if {name for name, method in methods.items() if method.iterative} - set(known):
            request = setup.request(rng, self._rows, "uniform")
            member = setup.trial(*request, new_seeds(rng, 1), unseen=self._pool).member(0)
            shares = {_SCRUB: descent.scrub_cost, _REPAIR: descent.repair_cost}
            known = budgets(setup, member, methods, shares, descent.steps, known)
        self._recipe = self._recipe.model_copy(update={"steps": known})
        self.config = self.config.model_copy(update={"recipe": self._recipe})

    def prepare(self, folder: RunFolder) -> None:
        self._set_steps(self._recipe.steps)
        config, recipe, setup = self.config, self._recipe, self._practice
        both: Any = self._methods(setup.learner)
        methods = tuple(both[name].replace(parameters=None) for name in (_SCRUB, _REPAIR))
        lambdas = self._grids[_SCRUB]["lambda_"]
        given = self._pool, self._task_rows, methods, recipe.kinds, lambdas, recipe.batch
        samplers = [ScrubSampler(setup, *given)] * config.training.threads
        objective = Lagrangian(methods, recipe.descent.caution)
        self._run = TrainingRun(config, samplers, objective, self._parameters, folder)

    def train(self, folder: RunFolder, tracker: Tracker) -> None:
        self._parameters = self._run.finish(tracker)
        write_archive(folder.weights, "scrubber", scrubber.VERSION, {}, as_arrays(self._parameters))
        tracker.log_weights(folder.weights)

    def restore(self, run: Path) -> None:
        folder, now = RunFolder(run), self.config
        then = checked(folder.read_settings(quietly=True))
        if key := first_among(_SPLIT, then, now):
            raise InputError(f"{key} chose the rows that the run trained on, so it cannot change")
        stored = read_archive(folder.weights, "scrubber", scrubber.VERSION)
        self._parameters = from_arrays(scrubber.upgraded(*stored, as_arrays(self._parameters)))
        stale = first_among(_TIMED, then, now) and not first_among(["recipe.steps"], then, now)
        self._set_steps({} if stale else self._recipe.steps)

    def report(self) -> Report:
        settings, recipe, methods = (
            self.config.evaluation,
            self._recipe,
            self._methods(self._setup.learner),
        )
        rng, results = Split.EVALUATION.rng(self.config.requests.seed, 1), Results(self._metrics)
        chosen = {kind: self._tune(kind) for kind in progress_bar("tuning", iterable=recipe.kinds)}
        tuned = {
            kind: {name: tuning.with_setting(methods[name], own[name]) for name in methods}
            for kind, own in chosen.items()
        }
        sweeps, figures, unseen = {}, list[Certificate](), {}
        for kind in progress_bar("evaluating", iterable=recipe.kinds * self.config.requests.count):
            parts = self._rows, self._test, self._pool
            comparison = Comparison(self._setup, *parts, kind, recipe.members, rng)
            results.add(kind, comparison, tuned[kind])
            if kind not in sweeps:
                working = {k: v for k, v in tuned[kind].items() if k not in results.errors}
                noisy = {
                    k: v
                    for k, v in working.items()
                    if k in (_SCRUB, "newton_scrub", "fisher_scrub")
                }
                sweeps[kind], unseen[kind] = (
                    self._sweeps(comparison, noisy),
                    comparison.trial.unseen,
                )
                if kind == "uniform" and settings.certificates:
                    with results.attempt("the certificates"):
                        figures += [
                            comparison.bound(*each, settings.confidence) for each in noisy.items()
                        ]
                        figures += (
                            self._risks(comparison, noisy[_SCRUB], rng) if _SCRUB in noisy else []
                        )
        audits: Audits = {}
        for kind in dict.fromkeys(["mislabelled", *recipe.kinds] * bool(settings.audit_trials)):
            own = tuned.get(kind, tuned[recipe.kinds[0]]).items()
            working = {name: method for name, method in own if name not in results.errors}
            setup = NetworkAuditSetup(self._setup, self._rows, unseen.get(kind), working, rng)
            with results.attempt(f"the audit of {kind} requests"):
                audit = membership_audit(
                    setup, settings.audit_trials, settings.shadow_fits, rng, kind
                )
                audits[AUDITS[kind]] = audit  # type: ignore[literal-required]
        rows: Any = self._described(results.rows(), chosen)
        self._margins = results.margins
        report = Report(methods=rows, certificates=figures, lambda_sweep=sweeps, audits=audits)
        report |= {"failures": results.failures, "klom_withheld": results.withheld}
        description = (
            f"{self._name}: ensembles of {recipe.members} networks with "
            f"{comparison.retrained.shape[1]} weights, trained on {len(self._rows.y)} rows. "
            f"T(D) is the {recipe.statistic} Fisher and the summed gradient. Each method is "
            f"tuned for each kind of request, on a grid of at most "
            f"{len(self._grids[_SCRUB]['lambda_'])}. Training and tuning use {len(self._pool.y)} "
            f"other rows. {self._budgets(rows)}"
        )
        return report | {"findings": scrub_findings(description, report, list(self._metrics))}

    def _budgets(self, rows: dict[str, Any]) -> str:
        """Says how much time the methods had."""
        descent, said = self._recipe.descent, ""
        for name, share in (_SCRUB, descent.scrub_cost), (_REPAIR, descent.repair_cost):
            took = rows[name]["seconds"] / rows["retrain"]["seconds"]
            overran = rows[name]["steps"] <= FEWEST_STEPS and took > share
            said += f"{name} and its rivals were given {share:g} of a retrain's time"
            said += f", but its fewest steps took {took:.2g}, so they had that" * overran + ". "
        return said.rstrip()

    def save_data(self, folder: RunFolder) -> None:
        write_archive(folder.margins, "margins", _MARGINS_VERSION, {}, self._margins)

    def _described(self, rows: dict[str, Any], chosen: dict[str, Any]) -> dict[str, Any]:
        """Adds to each method's row what it reads, and how it was set up."""
        rows["retrain"] |= {
            "reads": "all the retained rows",
            "reads_retained": True,
            "settings": {},
        }
        for name, method in self._methods(self._setup.learner).items():
            own = {kind: settings[name] for kind, settings in chosen.items()}
            rows[name] |= {
                "reads": method.reads + ", retained rows" * method.reads_retained,
                "reads_retained": method.reads_retained,
                "steps": method.budget if method.iterative else None,
                "settings": {k: {f.rstrip("_"): v for f, v in s.items()} for k, s in own.items()},
                "on_edge": {kind: tuning.edges(self._grids[name], s) for kind, s in own.items()},
            }
        return rows

    def _tune(self, kind: str) -> dict[str, dict[str, float]]:
        rng, n = Split.CALIBRATION.rng(self.config.seed, *kind.encode()), self._task_rows
        rows, rest = self._pool.take(slice(n)), self._pool.take(slice(n, n + len(self._test.y)))
        size = min(self._recipe.members, _TUNING_MEMBERS)
        comparison = Comparison(self._practice, rows, rest, rest, kind, size, rng)
        return tuning.best_settings(comparison, self._methods(self._practice.learner), self._grids)

    def _sweeps(self, comparison: Comparison, methods: dict[str, Scrub]) -> dict[str, Any]:
        lambdas, keys = self._recipe.sweep, ("information", "loss_retained", "predictive_kl")
        each = {
            (k, value): v.replace(lambda_=value) for k, v in methods.items() for value in lambdas
        }
        outcomes = comparison.outcomes(each, _TUNING_MEMBERS)
        scores = {key: comparison.scores(outcome) for key, outcome in outcomes.items()}
        return {
            name: {"lambda": lambdas}
            | {key: [scores[name, v][key] for v in lambdas] for key in keys}
            for name in methods
        }

    def _risks(
        self, comparison: Comparison, method: Scrub, rng: np.random.Generator
    ) -> list[Certificate]:
        """Bounds on the error rate of the first network that the method scrubs."""
        confidence, trial = self.config.evaluation.confidence, comparison.trial
        member, retained = trial.member(0), trial.rows.without(trial.index)
        weights = np.asarray(member.serve(comparison.model, method).posterior.mean)
        network, origin = (
            (method.name, comparison.model, weights),
            np.asarray(member.state.prior.mean),
        )
        plain = risk.data_free_prior(origin, retained.take(retained.weight > 0))
        learnt = risk.learnt_prior(self._setup, retained, self._pool, trial.seeds[:1], rng)
        bounds = [
            risk.risk_certificate(name, *network, prior, self._test, confidence, rng)
            for name, prior in (("risk_data_free_prior", plain), ("risk_learnt_prior", learnt))
        ]
        return [*bounds, risk.holdout_certificate(*network, self._test, confidence)]
