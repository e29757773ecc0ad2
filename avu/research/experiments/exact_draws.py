"""Train the map of exact draws on the marginal KL, and compare it with the exact posterior."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import numpy as np

from avu.certificates.certificate import Certificate, Retraining
from avu.certificates.exact_posterior import kl_bracket, moved_bracket
from avu.core.errors import InputError
from avu.core.progress import progress_bar
from avu.learners.nuts import Chains, sample_posterior
from avu.reports.report import Findings, Line, MethodRow, Plot, Report, ReportTable, summary
from avu.research.config import Config
from avu.research.evaluation.outcomes import serve
from avu.research.evaluation.study import Study
from avu.research.experiments.amortized import build_samplers, study_of
from avu.research.experiments.jobs import Recipe
from avu.research.experiments.run_folder import RunFolder, TrainingRun
from avu.research.experiments.settings import instantiate, mlp_size
from avu.research.experiments.tracking import Tracker
from avu.research.training.objective import DrawObjective
from avu.research.training.tasks import ExactSampler, Split
from avu.unlearners.draw_map import DrawMap
from avu.unlearners.policy import Policy
from avu.unlearners.unlearner import Unlearner

_BEST_GAUSSIAN = "retrain"
# For each request, the lower and the upper end.
_Brackets: TypeAlias = list[list[Certificate]]


class ExactDrawsRecipe(Recipe):
    """The affine part comes from the shipped network, or from `cubic` where there is none."""

    plug_ins = ("tasks", "optimizer")

    def __init__(self, config: Config):
        super().__init__(config)
        if (config.statistic.rung, instantiate(config.learner).name) != ("cubic", "variational"):
            raise InputError("the map of draws needs statistic=cubic and learner=variational")
        if config.evaluation.nuts_draws < 100:
            raise InputError("evaluation.nuts_draws must be at least 100 for this experiment")
        self._study = study = study_of(config)
        self._gaussian = Policy().serving(study.full.model, study.state)
        self._map = DrawMap.untrained(*mlp_size(config), config.seed)

    def prepare(self, folder: RunFolder) -> None:
        """Builds tasks with draws from NUTS, and reads any checkpoint."""
        config, study = self.config, self._study
        samplers, _ = build_samplers(config, study, ExactSampler, config.objective.draws)
        if any(sampler.shape.links > 1 for sampler in samplers):
            raise InputError("the map of draws is trained on single requests; set links to 1")
        assert self._map.parameters is not None
        objective = DrawObjective(self._gaussian)
        self._run = TrainingRun(config, samplers, objective, self._map.parameters, folder)

    def train(self, folder: RunFolder, tracker: Tracker) -> None:
        """Trains the map, and saves it."""
        self._map = DrawMap(self._run.finish(tracker))
        self._map.save(folder.weights)
        tracker.log_weights(folder.weights)

    def restore(self, run: Path) -> None:
        """Reads a saved run's map."""
        self._map = DrawMap.load(RunFolder(run).weights)

    def report(self) -> Report:
        """Compares the trained map with its closed form, its affine part and the baselines."""
        baselines = self.baselines().items()
        methods = {name: (method, DrawMap(skews=name == "cubic")) for name, method in baselines}
        methods["avu_affine"] = self._gaussian, DrawMap(skews=False)
        methods["avu_closed_form"] = self._gaussian, DrawMap()
        methods["avu"] = self._gaussian, self._map
        return exact_report(self._study, methods, self.config)


def exact_report(
    study: Study, methods: Mapping[str, tuple[Unlearner, DrawMap]], config: Config
) -> Report:
    """Measures how far moved draws are from the exact posterior of the retained rows.

    Args:
        study: The table and its fit.
        methods: For each name, an update of the Gaussian and a map that moves draws along with it.
        config: Gives the requests and the length of the chains.

    Returns:
        A report with a bracket on KL(moved draws || exact retained posterior) for each method and
        request. The keys `kl_upper_*` summarise its upper end.
    """
    requests, model, old = config.requests, study.full.model, study.state
    rng = Split.EVALUATION.rng(requests.seed, 1)

    def chains_of(fitted: Retraining) -> Chains:
        count, seed = config.evaluation.nuts_draws, int(rng.integers(2**31))
        return sample_posterior(model, fitted.prior, fitted.rows, fitted.fit.posterior, count, seed)

    before = chains_of(study.full)
    brackets: dict[str, _Brackets] = {name: [] for name in (*methods, _BEST_GAUSSIAN)}
    for kind in progress_bar("evaluating", iterable=list(requests.kinds) * requests.count):
        (case,) = study.cases(rng, [kind], study.request_size)
        (request,), refit, after = case.requests, case.retraining, chains_of(case.retraining)
        for name, (unlearner, draw_map) in methods.items():
            update = old, serve(model, unlearner, old, request)[0], request
            ends = moved_bracket(name, draw_map, update, (study.full, refit), (before, after))
            brackets[name].append(ends)
        ends = kl_bracket(_BEST_GAUSSIAN, refit.fit.posterior, refit, after, rng)
        brackets[_BEST_GAUSSIAN].append(ends)
    rows = {name: _summary(ends) for name, ends in brackets.items()}
    figures = [
        replace(end, scope=f"request {number}")
        for results in brackets.values()
        for number, ends in enumerate(results, 1)
        for end in ends
    ]
    return {"methods": rows, "certificates": figures, "findings": _findings(study, rows, brackets)}


def _values(brackets: _Brackets, end: int) -> list[float]:
    return [np.inf if (value := ends[end].value) is None else value for ends in brackets]


def _summary(brackets: _Brackets) -> MethodRow:
    return summary("kl_upper", _values(brackets, 1)) | {
        "kl_lower_median": float(np.median(_values(brackets, 0))),
        "kl_standard_error": float(np.median([ends[1].standard_error or 0.0 for ends in brackets])),
        "kl_kind": "estimate",
    }


def _findings(study: Study, rows: dict[str, MethodRow], brackets: dict[str, _Brackets]) -> Findings:
    own, gaussian = rows["avu"], rows[_BEST_GAUSSIAN]["kl_upper_median"]
    # An upper end can be lost in its own noise, so the ratio allows for two standard errors.
    ratio = gaussian / (own["kl_upper_median"] + 2 * own["kl_standard_error"])
    description = (
        f"{study.dataset.name}: draws of the exact posterior, moved to erase {study.request_size} "
        f"of {len(study.rows.y)} rows. {_BEST_GAUSSIAN} is the best Gaussian, refitted."
    )
    verdict = [
        "By the brackets' upper ends, with two standard errors added to the network's, its "
        f"draws are {ratio:.3g} times closer to the exact posterior than the best Gaussian.",
        "These are estimates of the marginal KL (4). For moved draws, (5) is infinite.",
    ]
    keys = ("kl_lower_median", "kl_upper_median", "kl_standard_error", "kl_upper_max", "failed")
    table = ReportTable(
        "KL to the exact retained posterior, in nats. Medians are over requests.",
        ["method", "lower end", "upper end", "its standard error", "worst upper", "failed"],
        [[name, *map(row.get, keys)] for name, row in rows.items()],
    )
    requests = list(range(1, own["requests"] + 1))
    lines = [Line(name, requests, _values(ends, 0)) for name, ends in brackets.items()]
    caption = "The lower end of each request's bracket."
    plot = Plot(caption, "request", "KL to the exact posterior (nats)", lines, log_y=True)
    return Findings(description, verdict, [table], [plot])
