"""Train the amortized scrub on the forgetting Lagrangian, and compare it with retraining."""

import functools
import itertools
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from avu.certificates.certificate import Certificate
from avu.config import Config, Scrubbing
from avu.errors import InputError
from avu.experiments.jobs import Recipe
from avu.experiments.run_folder import RunFolder, TrainingRun
from avu.experiments.settings import mlp_size
from avu.experiments.tracking import Tracker
from avu.reports.audits import membership_audit
from avu.reports.report import Audits, Report
from avu.runtime.progress import progress_bar
from avu.runtime.user_code import load_code
from avu.scrubbing.amortized import AmortizedScrub, Lagrangian
from avu.scrubbing.classifier import Classifier, Mlp, Sgd
from avu.scrubbing.contest import (
    Contest,
    NetworkLaboratory,
    Setting,
    scrub_findings,
    summarise_method,
)
from avu.scrubbing.readouts import risk_certificate
from avu.scrubbing.scrubs import (
    FineTuning,
    FisherScrub,
    GradientAscent,
    NewtonScrub,
    NoScrub,
    Scrub,
)
from avu.scrubbing.trials import Bench, ScrubSampler
from avu.tables.arrays import read_labelled, with_test_rows
from avu.training.tasks import Split

Chosen = dict[str, tuple[Scrub, Setting]]
_BASELINES = (GradientAscent(), FineTuning(), FisherScrub(), NewtonScrub())
_MIN_ROWS = 50  # chosen by hand: the fewest that a network is trained on


def tuning_grids(recipe: Scrubbing) -> dict[str, list[Setting]]:
    """Every combination of each method's values. All methods must have equally many."""
    grids = {}
    for name, axes in recipe.tuning.items():
        lists = {key: v if isinstance(v, list) else [v] for key, v in (axes or {}).items()}
        if not all(isinstance(v, int | float) and v > 0 for v in itertools.chain(*lists.values())):
            raise InputError(f"the values under recipe.tuning.{name} must be positive numbers")
        if lists:
            combinations = itertools.product(*lists.values())
            grids[name] = [dict(zip(lists, values, strict=True)) for values in combinations]
    sizes = {name: len(grid) for name, grid in grids.items()}
    if len(set(sizes.values())) != 1 or 0 in sizes.values():
        raise InputError(
            f"each method must be tuned on the same number of settings, but they have {sizes}"
        )
    return grids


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
        mlp = functools.partial(Mlp, hidden=tuple(recipe.hidden))
        factory = load_code(recipe.module) if recipe.module else mlp
        model = Classifier(factory, rows.x.shape[1], data.n_classes)
        model.dense  # noqa: B018 - runs the module on shapes, so that a bad one is refused now
        learner = Sgd(model, **recipe.sgd.model_dump())
        self._bench = Bench(learner, recipe.statistic, config.requests.fraction)
        self._name, self._recipe, self._grids = data.name, recipe, tuning_grids(recipe)
        self._scrubber = AmortizedScrub.untrained(*mlp_size(config), config.seed)
        if unknown := set(self._grids) - {method.name for method in (*_BASELINES, self._scrubber)}:
            raise InputError(f"recipe.tuning names an unknown method, {unknown.pop()!r}")
        if AmortizedScrub.name not in self._grids:
            raise InputError(f"recipe.tuning.{AmortizedScrub.name} needs values of lambda")
        # Some of the pool stays out of each task, so that tasks differ and tuning has test rows.
        self._task_rows = min(len(self._rows.y), int(0.85 * len(self._pool.y)))

    def prepare(self, folder: RunFolder) -> None:
        config, recipe, bench, pool = self.config, self._recipe, self._bench, self._pool
        lambdas = [setting["lambda"] for setting in self._grids[AmortizedScrub.name]]
        tasks = ScrubSampler(bench, pool, self._task_rows, recipe.kinds, lambdas, recipe.batch)
        samplers = [tasks] * config.training.threads
        self._run = TrainingRun(config, samplers, Lagrangian(), self._scrubber.parameters, folder)

    def train(self, folder: RunFolder, tracker: Tracker) -> None:
        self._scrubber = AmortizedScrub(self._run.finish(tracker))
        self._scrubber.save(folder.weights)
        tracker.log_weights(folder.weights)

    def restore(self, run: Path) -> None:
        self._scrubber = AmortizedScrub.load(RunFolder(run).weights)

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
            attacked = chosen.get("mislabelled", chosen[kinds[0]])
            laboratory = NetworkLaboratory(self._bench, rows, attacked, rng)
            audits["membership"] = membership_audit(laboratory, trials, settings.shadow_fits, rng)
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
        contest = Contest(self._bench, *parts, kind, self._recipe.members, rng)

        def best(method: Scrub) -> Setting:
            def score(setting: Setting) -> float:
                return contest.scores(contest.scrubbed(method, setting))["predictive_kl"]

            return min(self._grids[method.name], key=score)

        methods = [method for method in (*_BASELINES, self._scrubber) if method.name in self._grids]
        return {"none": (NoScrub(), {})} | {one.name: (one, best(one)) for one in methods}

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
        # The learnt prior is the same seed's run on half of the retained rows.
        kept = np.flatnonzero(trial.retained.weight)
        unseen = rng.permutation(kept)[: len(kept) // 2]
        learnt = self._bench.ensemble(trial.retained.without(unseen), trial.seeds[:1])[0]
        for name, centre, scored in (
            ("risk_data_free_prior", np.asarray(trial.known.origin)[0], kept),
            ("risk_learnt_prior", learnt, unseen),
        ):
            parts = contest.model, weights, centre, trial.rows.take(scored), contest.test
            bounds.append(risk_certificate(name, method.name, *parts, confidence, rng))
        return bounds
