"""The main experiment: train a network on the EUBO, and compare it with retraining."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from avu.core.errors import InputError
from avu.core.rows import Rows
from avu.core.user_code import Static
from avu.research.config import PLUG_INS, Config
from avu.research.evaluation.datasets import load_dataset
from avu.research.evaluation.evaluator import build_report
from avu.research.evaluation.study import Study, prepare_study
from avu.research.experiments.jobs import Recipe, Report
from avu.research.experiments.run_folder import RunFolder, TrainingRun
from avu.research.experiments.settings import instantiate
from avu.research.experiments.tracking import Tracker
from avu.research.training.flow import SECOND_STAGE, FlowLoss, TwoStages
from avu.research.training.likelihoods import named_model, source_for
from avu.research.training.objective import Loss
from avu.research.training.simulation import OwnTasks, Reference, Shape, Simulator, Source
from avu.research.training.tasks import Sampler
from avu.statistics.state import Statistic, holds_mean
from avu.unlearners.amortized import ANY_MODEL, Provenance, Weights, load_weights, untrained
from avu.unlearners.flow.network import FlowNetwork
from avu.unlearners.policy import Policy


class AmortizedRecipe(Recipe):
    """Trains a network to unlearn a posterior, and evaluates it on one table.

    References:
        Jose and Simeone (2021), A Unified PAC-Bayesian Framework for Machine Unlearning via
        Information Risk Minimization, equations (8) to (10).
    """

    plug_ins = PLUG_INS

    def __init__(self, config: Config):
        super().__init__(config)
        self._baselines, self._study = self.baselines(), study_of(config)
        self._flow: FlowNetwork | None = None

    def prepare(self, folder: RunFolder) -> None:
        """Builds the tasks, the untrained network and the loss, and reads any checkpoint."""
        config, study, tasks = self.config, self._study, self.config.tasks
        objective = _callable(config.objective.build(), "an objective")
        marginal, located = bool(getattr(objective, "moves_draws", False)), holds_mean(study.rung)
        if marginal and not (located or config.network.with_draw):
            raise InputError("this objective is for a map of W_l, so it needs network.with_draw")
        n_draws = 1 if located else config.objective.draws
        samplers, simulated = build_samplers(config, study, n_draws)
        widest = max(sampler.shape.parameters for sampler in samplers)
        widths = [sampler.source.n_columns(sampler.model, sampler.shape) for sampler in samplers]
        sizes = {study.statistic.n_summaries(width) for width in (*widths, study.rows.x.shape[1])}
        self._blueprint: dict[str, Any] = {
            "seed": config.seed,
            "rung": study.rung,
            "marginal": marginal,
            "model": study.full.model.name,
            "max_parameters": max(widest, study.full.prior.mean.size),
            "n_summaries": sizes.pop() if len(sizes) == 1 else None,
        }
        network = untrained(config.network.model_dump(), **self._blueprint)
        lineages = {sampler.model.lineage for sampler in samplers}
        lineage = lineages.pop() if len(lineages) == 1 else ANY_MODEL
        limits = widest, tasks.min_rows, tasks.max_fraction, tasks.added_share > 0
        provenance = Provenance(lineage, study.full.learner.name, simulated, *limits)
        self._weights = Weights(network, provenance)
        loss: Any = Loss(replace(network, parameters={}), Static.of(objective))
        parameters = network.parameters
        if jax.tree.leaves(parameters) and (stage := second_stage(config, study)):
            loss = TwoStages(loss, stage[1])
            parameters = parameters | {SECOND_STAGE: stage[0].parameters}
        self._run = TrainingRun(config, samplers, loss, parameters, folder)

    def train(self, folder: RunFolder, tracker: Tracker) -> None:
        """Trains the network, and saves it with what it was trained on."""
        parameters = dict(self._run.finish(tracker))
        if second := parameters.pop(SECOND_STAGE, None):
            self._flow = FlowNetwork(second)
            self._flow.save(folder.flow)
        network = replace(self._weights.unlearner, parameters=parameters)
        self._weights = self._weights._replace(unlearner=network)
        self._weights.save(folder.weights, self._blueprint)
        tracker.log_weights(folder.weights, *[folder.flow] * bool(self._flow))

    def restore(self, run: Path) -> None:
        """Reads a saved run's network, which its config may name as a user's own code."""
        self._weights = load_weights(run, self.config.network.model_dump())
        self._flow = FlowNetwork.load(run) if second_stage(self.config, self._study) else None

    def report(self) -> Report:
        """Compares the network, as `avu`, with the baselines and with retraining."""
        weights = jax.device_put(self._weights)
        own = Policy(weights=weights) if self.config.evaluation.policy else weights.unlearner
        return build_report(self._study, {**self._baselines, "avu": own}, self.config, self._flow)


def second_stage(config: Config, study: Study) -> tuple[FlowNetwork, FlowLoss] | None:
    """Builds the untrained flow and its loss, if the run has a flow to train.

    That needs third derivatives which are averaged over the posterior, as a variational fit's are.
    """
    family = config.family
    if family.name != "flow" or study.rung != "cubic" or not study.state.smoothing:
        return None
    untrained = FlowNetwork.untrained(family.width, family.depth, config.seed)
    return untrained, FlowLoss(family.draws, family.masked_share)


def study_of(config: Config) -> Study:
    """Loads and fits the table that a config evaluates on."""
    part, summariser = config.statistic, None
    if not part.built_in:
        summariser = Static.of(_callable(part.build(), "a statistic"))
    dataset = load_dataset(config.data, instantiate(config.model))
    learner = instantiate(config.learner)
    return prepare_study(dataset, learner, Statistic(part.rung, summariser), config)


def build_samplers(config: Config, study: Study, n_draws: int) -> tuple[list[Sampler], bool]:
    """Builds the sources of training tasks.

    Args:
        config: Its `tasks` section says where tables come from.
        study: Gives the model, the learner and the statistic. Its rows are not trained on.
        n_draws: How many draws of W_l each task has.

    Returns:
        A sampler for each shape of task, and whether all their tables are simulated.
    """
    tasks, model, rows = config.tasks, study.dataset.model, study.dataset.rows
    listed = list(filter(None, tasks.shapes.values()))
    shapes = [Shape(**shape.model_dump(exclude={"model"})) for shape in listed]
    source: Source = Simulator(
        tasks.min_rows, tasks.max_rows, tasks.raw_share, tasks.default_prior_share
    )
    models = [(named_model(s.model) if s.model else model).with_classes(s.classes) for s in listed]
    simulated = not tasks.reference
    simulator_alone = simulated and tasks.built_in and not tasks.prior_predictive
    if any(s.model for s in listed) and not simulator_alone:
        raise InputError("only the simulator makes tables for a shape with a model of its own")
    if model.built_in == bool(tasks.prior_predictive):
        raise InputError(
            "a NumPyro model and tasks=prior_predictive go together; try experiment=numpyro"
        )
    if predictive := tasks.prior_predictive:
        from avu.research.training.prior_predictive import PriorPredictive

        source = PriorPredictive.like(rows)
        n = min(int(float(f"{len(rows.y):.0e}")), predictive.max_rows)
        erased = max(1, int(n * tasks.max_fraction))
        shape = Shape(model.n_parameters(0), n, erased, predictive.batch)
        shapes = [shape] * config.training.threads
        models = [model] * len(shapes)
    elif tasks.reference:
        reference = load_dataset(tasks.reference, model)
        _require_disjoint(reference.rows, rows)
        source = Reference(reference.rows, tasks.reference.prior_scale)
        models = [reference.model] * len(shapes)
    if not tasks.built_in:
        own = tasks.build(n_classes=model.n_labels)
        if hasattr(own, "table"):
            if not isinstance(source, Simulator):
                raise InputError(
                    f"{tasks.target} makes its own tables; use it with tasks=simulated"
                )
            models, simulated = [model] * len(shapes), bool(getattr(own, "simulated", False))
        source = OwnTasks(own, source)
    shares = tasks.restandardized_share, tasks.added_share, tasks.drained_share
    shared = tasks.kinds, tasks.max_fraction, n_draws, *shares
    samplers = [
        Sampler(
            sized, study.full.learner, study.statistic, source_for(sized, source), shape, *shared
        )
        for sized, shape in zip(models, shapes, strict=True)
    ]
    return samplers, simulated


def _callable(part: Any, role: str) -> Any:
    if not callable(part):
        raise InputError(f"{role} must have a __call__ method, and {type(part).__name__} has none")
    return part


def _require_disjoint(reference: Rows, evaluated: Rows) -> None:
    """A few equal rows occur by chance in coarse tables. A large share is the same table."""
    known = {row.tobytes() for row in reference.cells}
    shared = sum(row.tobytes() in known for row in evaluated.cells)
    if shared > 0.1 * min(len(reference.y), len(evaluated.y)):
        raise InputError(
            f"{shared} evaluation rows are also in tasks.reference; the two tables must be disjoint"
        )
