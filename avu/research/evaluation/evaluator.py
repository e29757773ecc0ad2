"""An evaluation: every method's outcomes, certificates and audits."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from avu.core.arrays import Status, Vectors
from avu.core.gaussian import Gaussian, matched_noise
from avu.core.progress import progress_bar
from avu.models.prediction import predictive_kl
from avu.reports.report import Audits, KlBySize, MethodRow, Report, Setting, contour_data
from avu.research.config import PLUG_INS, Config, Evaluation
from avu.research.evaluation.audits import (
    AuditSetup,
    OverEager,
    best_attack,
    membership_audit,
    poison_audit,
)
from avu.research.evaluation.certifying import Auditor
from avu.research.evaluation.distributions import compare_with_exact
from avu.research.evaluation.outcomes import (
    RequestResult,
    retrain_cases,
    summarise_outcomes,
    unlearn_cases,
)
from avu.research.evaluation.reconstruction import reconstruction_audit
from avu.research.evaluation.study import Case, Study
from avu.research.training.tasks import Split
from avu.statistics.state import holds_mean, rung_height, statistic_size
from avu.unlearners.amortized import Amortized
from avu.unlearners.flow.network import FlowNetwork
from avu.unlearners.policy import Policy
from avu.unlearners.unlearner import Unlearner

_REQUESTS_PER_SIZE = 9  # chosen by hand: enough for a median on a plot


def build_report(
    study: Study, methods: Mapping[str, Unlearner], config: Config, flow: FlowNetwork | None = None
) -> Report:
    """Evaluates every method on the same requests, with the same draws of W_l.

    Args:
        study: The fitted table.
        methods: The unlearners by name. The trained one is `avu`.
        config: Its `requests` and `evaluation` sections say what to measure.
        flow: The second stage of `avu`, if it has one.

    Returns:
        The KLs to the refits and to the exact posterior, with the certificates, the audits and the
        data for plots.
    """
    requests, settings = config.requests, config.evaluation

    def stream(number: int) -> np.random.Generator:
        return Split.EVALUATION.rng(requests.seed, number)

    noise = matched_noise(stream(2), settings.draws, study.full.prior.mean.size)
    kinds = requests.kinds * requests.count
    cases = study.cases(stream(1), kinds, study.request_size, requests.links)
    outcomes = {
        name: unlearn_cases(study, method, cases, noise)
        for name, method in progress_bar("evaluating", iterable=methods.items())
    }
    outcomes["retrain"] = retrain_cases(study, cases)
    exact = compare_with_exact(study, methods, cases, outcomes, flow, settings, stream(6))
    certificates = exact.brackets
    if settings.certificates:
        certificates = list(Auditor(study, cases, config, stream(3)).certify(outcomes, exact))
    before, refit = study.full.fit.posterior, cases[0].retraining.fit.posterior
    after, rows = outcomes["avu"][0].posterior, {}
    for name, results in (outcomes | exact.outcomes).items():
        row = summarise_outcomes(cases[: len(results)], results)
        inputs = _inputs(study, exact.methods.get(name), results[0])
        rows[name] = row | inputs | exact.row(name, row["seconds"])
    return {
        "setting": _setting(study, cases, config, flow),
        "methods": rows,
        "certificates": certificates,
        "kl_by_size": _kl_by_size(study, methods, settings.size_fractions, noise, stream(4)),
        "audits": _audits(study, methods, cases[0], outcomes, settings, stream(5)),
        "contours": contour_data(study.dataset.parameter_names, before, after, refit),
        "marginal": exact.marginal,
    }


def _setting(study: Study, cases: Sequence[Case], config: Config, flow: Any) -> Setting:
    size = study.full.prior.mean.size
    n_summaries = study.statistic.n_summaries(study.rows.x.shape[1])
    return {
        "data": study.dataset.name,
        "model": study.full.model.name,
        "learner": study.full.learner.name,
        "family": "flow" if flow else "gaussian",
        "statistic": study.rung,
        "statistic_size": statistic_size(study.rung, size) + n_summaries,
        "parts": {group: getattr(config, group).target for group in PLUG_INS},
        "replaced_parts": [group for group in PLUG_INS if not getattr(config, group).built_in],
        "rows": len(study.rows.y),
        "test_rows": len(study.test.y),
        "parameters": size,
        "request_size": study.request_size,
        "kinds": config.requests.kinds,
        "failed_references": sum(int(case.retraining.fit.status) != Status.OK for case in cases),
    }


def _inputs(study: Study, method: Unlearner | None, outcome: RequestResult) -> MethodRow:
    if method is None:
        return {"reads": "all the retained rows", "within_statistic": False, "moves_draws": False}
    rung = study.rung_for(method)
    moves, located = method.moves_draws(rung), holds_mean(rung)
    # The default policy reads whatever there is.
    by_default = isinstance(method, Policy) and not (method.weights or method.unlearner)
    used = max(method.needs, "gaussian", key=rung_height) if located and not by_default else rung
    network = method.weights.unlearner if isinstance(method, Policy) and method.weights else method
    blind = isinstance(network, Amortized) and not network.with_draw
    parts = ["W_l"] * (moves or not (outcome.exact or blind)) + [f"T(D): {used}", "D_e"]
    return {"reads": ", ".join(parts), "within_statistic": rung == study.rung, "moves_draws": moves}


def _kl_by_size(
    study: Study,
    methods: Mapping[str, Unlearner],
    fractions: list[float],
    noise: Vectors,
    rng: np.random.Generator,
) -> KlBySize:
    n = len(study.rows.y)
    sizes = sorted({int(np.clip(round(fraction * n), 1, n - 1)) for fraction in fractions})
    medians: dict[str, list[float]] = {name: [] for name in methods}
    for size in sizes:
        cases = study.cases(rng, ["uniform"] * _REQUESTS_PER_SIZE, size)
        for name, method in methods.items():
            kls = [outcome.kl for outcome in unlearn_cases(study, method, cases, noise)]
            medians[name].append(float(np.median(kls)))
    return {"sizes": sizes, "median": medians}


def _audits(
    study: Study,
    methods: Mapping[str, Unlearner],
    case: Case,
    outcomes: Mapping[str, list[RequestResult]],
    settings: Evaluation,
    rng: np.random.Generator,
) -> Audits:
    if not settings.audit_trials:
        return {}
    refit = case.retraining.fit.posterior
    retained = np.delete(np.arange(len(study.rows.y)), case.erased)
    groups = {"erased": study.rows.take(case.erased), "retained": study.rows.take(retained)}
    firsts = {name: results[0] for name, results in outcomes.items()}
    gaussians = {name: o.posterior for name, o in firsts.items() if o.exact and o.posterior}
    # The attacks draw from a method's Gaussian, so they would not see a distribution of its own.
    audited = {n: m for n, m in methods.items() if not any(o.distribution for o in outcomes[n])}
    tested = {n: (m, study.rung_for(m)) for n, m in {**audited, "over_eager": OverEager()}.items()}
    setup = AuditSetup(study.full, study.statistic, study.request, tested)

    def by_group(q: Gaussian) -> dict[str, float]:
        kls = {name: predictive_kl(setup.model, q, refit, rows) for name, rows in groups.items()}
        return {name: float(each.mean()) for name, each in kls.items()}

    return {
        "membership": membership_audit(setup, settings.audit_trials, settings.shadow_fits, rng),
        "poison": poison_audit(setup, rng),
        "predictive_kl": {name: by_group(q) for name, q in gaussians.items()},
        "one_draw": {name: best_attack(q, refit, rng) for name, q in gaussians.items()},
        "reconstruction": reconstruction_audit(setup, rng),
    }
