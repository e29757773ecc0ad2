"""Every certificate of an evaluation. Those about one request are about the first one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from avu.certificates.attacker import attacker_limit
from avu.certificates.bracket import kl_bracket
from avu.certificates.certificate import RERUN, Certificate
from avu.certificates.dossier import distance_certificates
from avu.certificates.future import future_request_bound
from avu.certificates.importance import log_evidence
from avu.certificates.information_loss import information_loss
from avu.certificates.pac_bayes import estimate_xi, estimated_eubo_bound, irm_objective
from avu.certificates.rerun import compiled_kl
from avu.certificates.risk import RiskBounds
from avu.evaluation.outcomes import Outcome
from avu.evaluation.study import Case, Study
from avu.learners.nuts import Chains, sample_posterior
from avu.models.densities import expected_total_loss
from avu.values.gaussian import Gaussian


def certify_methods(
    study: Study,
    cases: Sequence[Case],
    outcomes: Mapping[str, Sequence[Outcome]],
    config: Mapping[str, Any],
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

    def __init__(
        self, study: Study, case: Case, config: Mapping[str, Any], rng: np.random.Generator
    ):
        self.study, self.case, self.rng = study, case, rng
        self.confidence: float = config["evaluation"]["confidence"]
        model, _, prior, rows, refit = case.retraining
        self.erased, uniform = study.rows.take(case.index), case.kind == "uniform"
        self.evidence = (
            log_evidence(study.full._replace(prior=prior), rng),
            log_evidence(case.retraining, rng),
        )
        self.chains = Chains(None, "NUTS was not run; evaluation=full runs it")
        if count := config["evaluation"]["nuts_draws"]:
            self.chains = sample_posterior(
                model, prior, rows, refit.posterior, count, int(rng.integers(2**31))
            )
        self.xi = None
        if uniform and len(study.test.y):
            self.xi = estimate_xi(
                model, study.full.fit.posterior, study.rows, study.test, len(case.index), rng
            )
        data, selected = config["data"], 0 if uniform else len(case.index)
        self.risk = RiskBounds(
            case.retraining,
            study.scaling,
            data["standardize"],
            data["prior_scale"],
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
