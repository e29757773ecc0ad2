"""The certificates of every method in an evaluation."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from avu.certificates.certificate import RERUN, Certificate, attacker_limit
from avu.certificates.exact_posterior import information_loss, log_evidence
from avu.certificates.monte_carlo import Unlearned, divergence, expected_loss
from avu.certificates.pac_bayes import RiskBounds, estimate_xi, estimated_eubo_bound, irm_objective
from avu.certificates.rerun import distance_certificates, future_request_bound, kl_to_refit
from avu.core.gaussian import Gaussian
from avu.research.config import Config
from avu.research.evaluation.distributions import Comparison
from avu.research.evaluation.outcomes import RequestResult
from avu.research.evaluation.study import Case, Study


class Auditor:
    """Computes once what the certificates of all methods share. Most are for the first request."""

    def __init__(self, study: Study, cases: list[Case], config: Config, rng: np.random.Generator):
        self.study, self.kinds, self.rng = study, [case.kind for case in cases], rng
        self.confidence, self.retraining = config.evaluation.confidence, cases[0].retraining
        model, _, prior, rows, refit = self.retraining
        self.erased = study.rows.take(cases[0].erased)
        before = study.full._replace(prior=prior)
        self.evidence = log_evidence(before, rng), log_evidence(self.retraining, rng)
        self.xi, uniform, m = None, self.kinds[0] == "uniform", len(self.erased.y)
        if uniform and len(study.test.y):
            self.xi = estimate_xi(model, before.fit.posterior, study.rows, study.test, m, rng)
        scaled = study.scaling, config.data.standardize, config.data.prior_scale
        self.risk = RiskBounds(self.retraining, *scaled, 0 if uniform else m, self.confidence)

    def certify(
        self, outcomes: Mapping[str, Sequence[RequestResult]], exact: Comparison
    ) -> Iterator[Certificate]:
        """Yields those of each method and, as `avu_flow`, those of the flow of `avu`."""
        for method, results in outcomes.items():
            first, (_, *bracket, _) = results[0], exact.results[method][0]
            if method in exact.bent:  # these are about its Gaussian
                bracket = exact.bracket(method, first.posterior, self.retraining, self.rng)
            if (q := first.posterior) and first.exact:
                yield from self._of_gaussian(method, q, bracket, first.test_loss)
            elif first.distribution:
                yield from self._of_other(method, first.distribution, bracket, None)
            else:
                kl = Certificate(
                    "kl_to_refit", method, "exact" if first.exact else "estimate", RERUN
                )
                kl = kl.at(first.marginal)
                reason = "this method's output depends on W_l" if q else "the request failed"
                yield from (kl, attacker_limit(kl), replace(kl, name="all_others").withhold(reason))
            yield from self._of_future_requests(method, results)
        flow, *bracket, _ = exact.results["avu"][0]
        if "avu" in exact.bent and flow:
            bracket = [replace(end, method="avu_flow") for end in bracket]
            refit = exact.results["refit_flow"][0].distribution
            yield from self._of_other("avu_flow", flow, bracket, refit)

    def _of_gaussian(
        self, method: str, q: Gaussian, bracket: list[Certificate], test_loss: float | None
    ) -> list[Certificate]:
        settings = self.retraining, self.rng, self.confidence
        *to_refit, proved = distance_certificates(method, q, *settings)
        loss, *others = self._of_any(method, q, test_loss)
        return [*to_refit, replace(proved, measured=loss.value), *bracket, loss, *others]

    def _of_other(
        self, method: str, q: Unlearned, bracket: list[Certificate], refit: Unlearned | None
    ) -> list[Certificate]:
        kl, test = kl_to_refit(method, q, self.retraining, refit), self.study.test
        loss = len(test.y) and expected_loss(self.retraining.model, q, test, self.rng).value
        others = self._of_any(method, q, loss / len(test.y) if len(test.y) else None)
        return [kl, attacker_limit(kl), *bracket, *others]

    def _of_any(self, method: str, q: Unlearned, test_loss: float | None) -> Iterator[Certificate]:
        """The information loss, and then the figures about generalisation."""
        model, _, prior, rows, _ = self.retraining
        yield (loss := information_loss(method, q, self.retraining, self.erased, *self.evidence))
        n, (kl, error) = float(rows.weight.sum()), divergence(q, prior, self.rng)
        fit = expected_loss(model, q, rows, self.rng).value / n
        meaning = "log loss on the retained rows + KL(unlearned || prior) / beta"
        irm = Certificate("irm_objective_7", method, "exact", "prior", meaning)
        irm = irm if error is None else replace(irm, kind="estimate")
        yield irm.at(irm_objective(fit, kl, n), training_loss=fit, kl=kl, beta=n)
        eubo = estimated_eubo_bound(model, loss, self.xi, len(self.erased.y), self.confidence)
        yield replace(eubo, measured=test_loss)
        holdout = self.risk.holdout(method, q, self.study.test)
        learnt, of_prior = self.risk.learnt(method, q)
        for bound in (self.risk.data_free(method, q), learnt, holdout):
            yield replace(bound, measured=holdout.terms.get("error"))
        yield of_prior

    def _of_future_requests(
        self, method: str, outcomes: Sequence[RequestResult]
    ) -> Iterator[Certificate]:
        for kind in dict.fromkeys(self.kinds):
            kls = [o.marginal for k, o in zip(self.kinds, outcomes, strict=True) if k == kind]
            requests = f"{kind} requests of {self.study.request_size} rows"
            bound = future_request_bound(method, kls, requests, self.confidence)
            if not outcomes[0].exact:
                bound = bound.withhold("this method's KLs are themselves estimates")
            yield replace(bound, measured=float(np.quantile(kls, 0.95, method="lower")))
