"""An evaluation: every method's outcomes, certificates and audits."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from avu.certificates.certificate import RERUN, Certificate, attacker_limit
from avu.certificates.exact_posterior import information_loss, kl_bracket, log_evidence
from avu.certificates.pac_bayes import estimate_xi, estimated_eubo_bound, irm_objective
from avu.certificates.rerun import distance_certificates, future_request_bound
from avu.certificates.risk import RiskBounds
from avu.config import PLUG_INS, Config, Evaluation
from avu.core.arrays import Array, Status
from avu.core.gaussian import Gaussian, compiled_kl, matched_noise
from avu.learners.nuts import Chains, sample_posterior
from avu.models.model import expected_total_loss
from avu.models.prediction import predictive_kl
from avu.reports.audits import Laboratory, OverEager, best_attack, poison_audit
from avu.reports.membership import membership_audit
from avu.reports.outcomes import Outcome, retrain_cases, summarise_outcomes, unlearn_cases
from avu.reports.report import contour_data
from avu.reports.study import Case, Study
from avu.runtime.progress import progress_bar
from avu.training.tasks import Split
from avu.unlearners.policy import Method
from avu.unlearners.state import holds_mean, rung_height, statistic_size


def build_report(study: Study, methods: Mapping[str, Method], config: Config) -> dict[str, Any]:
    requests, settings, size = config.requests, config.evaluation, study.full.prior.mean.size

    def stream(number: int) -> np.random.Generator:
        return Split.EVALUATION.rng(requests.seed, number)

    rng, noise = stream(1), matched_noise(stream(2), settings.draws, size)
    kinds = list(requests.kinds) * requests.count
    cases = study.cases(rng, kinds, study.request_size, requests.links)
    outcomes = {
        name: unlearn_cases(study, method, cases, noise)
        for name, method in progress_bar("evaluating", iterable=methods.items())
    }
    outcomes["retrain"] = retrain_cases(study, cases)

    first = {name: results[0].posterior for name, results in outcomes.items()}
    certificates = (
        certify_methods(study, cases, outcomes, config, stream(3)) if settings.certificates else []
    )
    return {
        "setting": {
            "data": study.dataset.name,
            "model": study.full.model.name,
            "learner": study.full.learner.name,
            "statistic": study.rung,
            "statistic_size": statistic_size(study.rung, size)
            + study.keeps.n_summaries(study.rows.x.shape[1]),
            "parts": {group: getattr(config, group).target for group in PLUG_INS},
            "rows": len(study.rows.y),
            "test_rows": len(study.test.y),
            "parameters": size,
            "request_size": study.request_size,
            "kinds": list(requests.kinds),
            "failed_references": sum(case.retraining.fit.status != Status.OK for case in cases),
        },
        "methods": {
            name: {
                **summarise_outcomes(cases, results),
                **_inputs(study, methods.get(name), results[0]),
            }
            for name, results in outcomes.items()
        },
        "certificates": [asdict(certificate) for certificate in certificates],
        "kl_by_size": _kl_by_size(study, methods, settings.size_fractions, noise, stream(4)),
        "audits": _audits(study, methods, cases[0], outcomes, settings, stream(5)),
        "contours": contour_data(
            study.dataset.parameter_names,
            study.full.fit.posterior,
            first.get("avu"),
            cases[0].retraining.fit.posterior,
        ),
    }


def _inputs(study: Study, method: Method | None, outcome: Outcome) -> dict[str, Any]:
    """`within_statistic` is false for a method that had to be given more than the run's T(D)."""
    if method is None:
        return {"reads": "all the retained rows", "within_statistic": False, "moves_draws": False}
    rung = study.rung_for(method)
    moves, located = method.moves_draws(rung), holds_mean(rung)
    used = max(method.needs, "gaussian", key=rung_height) if located else rung
    parts = ["W_l"] * (moves or not outcome.exact) + [f"T(D): {used}", "D_e"]
    return {"reads": ", ".join(parts), "within_statistic": rung == study.rung, "moves_draws": moves}


def _kl_by_size(
    study: Study,
    methods: Mapping[str, Method],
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
    methods: Mapping[str, Method],
    case: Case,
    outcomes: Mapping[str, list[Outcome]],
    settings: Evaluation,
    rng: np.random.Generator,
) -> dict[str, Any]:
    if not settings.audit_trials:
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
    laboratory = Laboratory(study.full, study.keeps, study.request, tested)
    return {
        "membership": membership_audit(
            laboratory, settings.audit_trials, settings.shadow_fits, rng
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


def certify_methods(
    study: Study,
    cases: Sequence[Case],
    outcomes: Mapping[str, Sequence[Outcome]],
    config: Config,
    rng: np.random.Generator,
) -> list[Certificate]:
    auditor = _Auditor(study, cases[0], config, rng)
    certificates = []
    for method, results in outcomes.items():
        certificates += auditor.certify(method, results[0])
        for kind in dict.fromkeys(case.kind for case in cases):
            kls = [
                result.marginal
                for case, result in zip(cases, results, strict=True)
                if case.kind == kind
            ]
            bound = future_request_bound(
                method, kls, f"{kind} requests of {study.request_size} rows", auditor.confidence
            )
            if not results[0].exact:
                bound = bound.withhold("this method's KLs are themselves estimates")
            certificates.append(
                replace(bound, measured=float(np.quantile(kls, 0.95, method="lower")))
            )
    return certificates


class _Auditor:
    """Computes once what the certificates of all methods share."""

    def __init__(self, study: Study, case: Case, config: Config, rng: np.random.Generator):
        self.study, self.case, self.rng = study, case, rng
        self.confidence: float = config.evaluation.confidence
        model, _, prior, rows, refit = case.retraining
        self.erased, uniform = study.rows.take(case.index), case.kind == "uniform"
        self.evidence = (
            log_evidence(study.full._replace(prior=prior), rng),
            log_evidence(case.retraining, rng),
        )
        self.chains = Chains(None, "NUTS was not run; evaluation=full runs it")
        if count := config.evaluation.nuts_draws:
            self.chains = sample_posterior(
                model, prior, rows, refit.posterior, count, int(rng.integers(2**31))
            )
        self.xi = None
        if uniform and len(study.test.y):
            self.xi = estimate_xi(
                model, study.full.fit.posterior, study.rows, study.test, len(case.index), rng
            )
        data, selected = config.data, 0 if uniform else len(case.index)
        self.risk = RiskBounds(
            case.retraining,
            study.scaling,
            data.standardize,
            data.prior_scale,
            selected,
            self.confidence,
        )

    def certify(self, method: str, outcome: Outcome) -> list[Certificate]:
        if outcome.posterior is not None and outcome.exact:
            q = outcome.posterior
            return [*self._distances(method, q, outcome), *self._risks(method, q)]
        kl = Certificate("kl_to_refit", method, "exact" if outcome.exact else "estimate", RERUN).at(
            outcome.marginal
        )
        reason = (
            "the request failed"
            if outcome.posterior is None
            else "this method's output is not Gaussian"
        )
        return [kl, attacker_limit(kl), replace(kl, name="all_others").withhold(reason)]

    def _distances(self, method: str, q: Gaussian, outcome: Outcome) -> list[Certificate]:
        retraining = self.case.retraining
        loss = information_loss(method, q, retraining, self.erased, *self.evidence)
        *to_refit, proved = distance_certificates(method, q, retraining, self.rng, self.confidence)
        eubo = estimated_eubo_bound(
            retraining.model, loss, self.xi, len(self.case.index), self.confidence
        )
        n = retraining.rows.weight.sum()
        fit = float(expected_total_loss(retraining.model, q, retraining.rows)) / n
        kl = float(compiled_kl(q, retraining.prior))
        irm = Certificate(
            "irm_objective_7",
            method,
            "exact",
            "prior",
            "log loss on the retained rows + KL(unlearned || prior) / beta",
        )
        return [
            *to_refit,
            replace(proved, measured=loss.value),
            *kl_bracket(method, q, retraining, self.chains, self.rng),
            loss,
            irm.at(irm_objective(fit, kl, n), training_loss=fit, kl=kl, beta=n),
            replace(eubo, measured=outcome.test_loss),
        ]

    def _risks(self, method: str, q: Gaussian) -> list[Certificate]:
        holdout = self.risk.holdout(method, q, self.study.test)
        learnt, of_prior = self.risk.learnt(method, q)
        bounds = (self.risk.data_free(method, q), learnt, holdout)
        return [
            *(replace(bound, measured=holdout.terms.get("error")) for bound in bounds),
            of_prior,
        ]
