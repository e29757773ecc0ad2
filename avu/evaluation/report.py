"""An evaluation, as the plain data that report.json holds."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from avu.audits.membership import membership_audit
from avu.audits.one_draw import best_attack
from avu.audits.over_eager import OverEager
from avu.audits.poison import poison_audit
from avu.audits.trials import Laboratory
from avu.evaluation.certify import certify_methods
from avu.evaluation.outcomes import Outcome, retrain_cases, summarise_outcomes, unlearn_cases
from avu.evaluation.study import Case, Study
from avu.models.prediction import predictive_kl
from avu.reports.contours import contour_data
from avu.statistics.statistic import holds_mean, rung_height, statistic_size
from avu.tasks.sampler import Split
from avu.unlearners.base import Unlearner
from avu.values.gaussian import matched_noise
from avu.values.precision import Array
from avu.values.progress import progress_bar
from avu.values.status import Status


def build_report(
    study: Study, methods: Mapping[str, Unlearner], config: Mapping[str, Any]
) -> dict[str, Any]:
    requests, settings, size = config["requests"], config["evaluation"], study.full.prior.mean.size

    def stream(number: int) -> np.random.Generator:
        return Split.EVALUATION.rng(requests["seed"], number)

    rng, noise = stream(1), matched_noise(stream(2), settings["draws"], size)
    kinds = list(requests["kinds"]) * requests["count"]
    cases = study.cases(rng, kinds, study.request_size, requests["links"])
    outcomes = {
        name: unlearn_cases(study, method, cases, noise)
        for name, method in progress_bar("evaluating", iterable=methods.items())
    }
    outcomes["retrain"] = retrain_cases(study, cases)

    first = {name: results[0].posterior for name, results in outcomes.items()}
    certificates = (
        certify_methods(study, cases, outcomes, config, stream(3))
        if settings["certificates"]
        else []
    )
    return {
        "setting": {
            "data": study.dataset.name,
            "model": study.full.model.name,
            "learner": study.full.learner.name,
            "statistic": study.rung,
            "statistic_size": statistic_size(study.rung, size),
            "rows": len(study.rows.y),
            "test_rows": len(study.test.y),
            "parameters": size,
            "request_size": study.request_size,
            "kinds": list(requests["kinds"]),
            "failed_references": sum(case.retraining.fit.status != Status.OK for case in cases),
        },
        "methods": {
            name: {**summarise_outcomes(cases, results), **_inputs(study, methods.get(name))}
            for name, results in outcomes.items()
        },
        "certificates": [asdict(certificate) for certificate in certificates],
        "kl_by_size": _kl_by_size(study, methods, settings["size_fractions"], noise, stream(4)),
        "audits": _audits(study, methods, cases[0], outcomes, settings, stream(5)),
        "contours": contour_data(
            study.dataset.parameter_names,
            study.full.fit.posterior,
            first.get("avu"),
            cases[0].retraining.fit.posterior,
        ),
    }


def _inputs(study: Study, method: Unlearner | None) -> dict[str, Any]:
    """`within_statistic` is false for a method that had to be given more than the run's T(D)."""
    if method is None:
        return {"reads": "all the retained rows", "within_statistic": False, "moves_draws": False}
    rung = study.rung_for(method)
    moves, located = method.moves_draws(rung), holds_mean(rung)
    used = max(method.needs, "gaussian", key=rung_height) if located else rung
    parts = ["W_l"] * (moves or not located) + [f"T(D): {used}", "D_e"]
    return {"reads": ", ".join(parts), "within_statistic": rung == study.rung, "moves_draws": moves}


def _kl_by_size(
    study: Study,
    methods: Mapping[str, Unlearner],
    fractions: list[float],
    noise: Array,
    rng: np.random.Generator,
) -> dict[str, Any]:
    """The median KL of nine uniform requests at each size."""
    n = len(study.rows.y)
    sizes = sorted({int(np.clip(round(fraction * n), 1, n - 1)) for fraction in fractions})
    medians: dict[str, list[float]] = {name: [] for name in methods}
    for size in sizes:
        cases = study.cases(rng, ["uniform"] * 9, size)
        for name, method in methods.items():
            medians[name].append(
                float(
                    np.median(
                        [outcome.kl for outcome in unlearn_cases(study, method, cases, noise)]
                    )
                )
            )
    return {"sizes": sizes, "median": medians}


def _audits(
    study: Study,
    methods: Mapping[str, Unlearner],
    case: Case,
    outcomes: Mapping[str, list[Outcome]],
    settings: Mapping[str, Any],
    rng: np.random.Generator,
) -> dict[str, Any]:
    if not settings["audit_trials"]:
        return {}
    refit = case.retraining.fit.posterior
    retained = np.delete(np.arange(len(study.rows.y)), case.index)
    groups = {"erased": study.rows.take(case.index), "retained": study.rows.take(retained)}
    gaussians = {
        name: q for name, (first, *_) in outcomes.items() if first.exact and (q := first.posterior)
    }
    tested = {
        name: (method, study.rung_for(method))
        for name, method in {**methods, "over_eager": OverEager()}.items()
    }
    laboratory = Laboratory(study.full, study.request, tested)
    return {
        "membership": membership_audit(
            laboratory, settings["audit_trials"], settings["shadow_fits"], rng
        ),
        "poison": poison_audit(laboratory, rng),
        "predictive_kl": {
            name: {
                group: float(predictive_kl(study.full.model, q, refit, rows).mean())
                for group, rows in groups.items()
            }
            for name, q in gaussians.items()
        },
        "one_draw": {name: best_attack(q, refit, rng) for name, q in gaussians.items()},
    }
