"""An evaluation: every method's outcomes, certificates and audits."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from avu.certificates.certificate import RERUN, Certificate, attacker_limit
from avu.certificates.exact_posterior import information_loss, kl_bracket, log_evidence
from avu.certificates.pac_bayes import RiskBounds, estimate_xi, estimated_eubo_bound, irm_objective
from avu.certificates.rerun import distance_certificates, future_request_bound
from avu.core.arrays import Status, Vectors
from avu.core.gaussian import Gaussian, compiled_kl, matched_noise
from avu.core.progress import progress_bar
from avu.learners.nuts import CHAINS, Chains, sample_posterior
from avu.models.expectations import expected_total_loss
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
from avu.unlearners.policy import Policy
from avu.unlearners.unlearner import Unlearner

_REQUESTS_PER_SIZE = 9  # chosen by hand: enough for a median on a plot


def build_report(study: Study, methods: Mapping[str, Unlearner], config: Config) -> Report:
    """Evaluates every method on the same requests, with the same draws of W_l.

    Args:
        study: The fitted table.
        methods: The unlearners by name. The trained one is `avu`.
        config: Its `requests` and `evaluation` sections say what to measure.

    Returns:
        The KLs to the refits, with the certificates, the audits and the data for plots.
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
    certificates = []
    if settings.certificates:
        auditor = _Auditor(study, cases, config, stream(3))
        certificates = [figure for item in outcomes.items() for figure in auditor.certify(*item)]
    before, refit = study.full.fit.posterior, cases[0].retraining.fit.posterior
    after = outcomes["avu"][0].posterior
    return {
        "setting": _setting(study, cases, config),
        "methods": {
            name: summarise_outcomes(cases, results) | _inputs(study, methods.get(name), results[0])
            for name, results in outcomes.items()
        },
        "certificates": certificates,
        "kl_by_size": _kl_by_size(study, methods, settings.size_fractions, noise, stream(4)),
        "audits": _audits(study, methods, cases[0], outcomes, settings, stream(5)),
        "contours": contour_data(study.dataset.parameter_names, before, after, refit),
    }


def _setting(study: Study, cases: Sequence[Case], config: Config) -> Setting:
    size = study.full.prior.mean.size
    n_summaries = study.statistic.n_summaries(study.rows.x.shape[1])
    return {
        "data": study.dataset.name,
        "model": study.full.model.name,
        "learner": study.full.learner.name,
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
    used = max(method.needs, "gaussian", key=rung_height) if located else rung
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
    tested = {n: (m, study.rung_for(m)) for n, m in {**methods, "over_eager": OverEager()}.items()}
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


class _Auditor:
    """Computes once what the certificates of all methods share. Most are for the first request."""

    def __init__(self, study: Study, cases: list[Case], config: Config, rng: np.random.Generator):
        self.study, self.kinds, self.rng = study, [case.kind for case in cases], rng
        self.confidence, self.retraining = config.evaluation.confidence, cases[0].retraining
        model, _, prior, rows, refit = self.retraining
        self.erased = study.rows.take(cases[0].erased)
        before = study.full._replace(prior=prior)
        self.evidence = log_evidence(before, rng), log_evidence(self.retraining, rng)
        no_draws = np.empty((CHAINS, 0, prior.mean.size))
        self.chains = Chains(no_draws, "NUTS was not run; evaluation=full runs it")
        if count := config.evaluation.nuts_draws:
            seed = int(rng.integers(2**31))
            self.chains = sample_posterior(model, prior, rows, refit.posterior, count, seed)
        self.xi, uniform, m = None, self.kinds[0] == "uniform", len(self.erased.y)
        if uniform and len(study.test.y):
            self.xi = estimate_xi(model, before.fit.posterior, study.rows, study.test, m, rng)
        scaled = study.scaling, config.data.standardize, config.data.prior_scale
        self.risk = RiskBounds(self.retraining, *scaled, 0 if uniform else m, self.confidence)

    def certify(self, method: str, outcomes: Sequence[RequestResult]) -> Iterator[Certificate]:
        first = outcomes[0]
        if (q := first.posterior) and first.exact:
            yield from self._distances(method, q, first.test_loss)
            holdout = self.risk.holdout(method, q, self.study.test)
            learnt, of_prior = self.risk.learnt(method, q)
            for bound in (self.risk.data_free(method, q), learnt, holdout):
                yield replace(bound, measured=holdout.terms.get("error"))
            yield of_prior
        else:
            kl = Certificate("kl_to_refit", method, "exact" if first.exact else "estimate", RERUN)
            kl = kl.at(first.marginal)
            reason = "this method's output is not Gaussian" if q else "the request failed"
            yield from (kl, attacker_limit(kl), replace(kl, name="all_others").withhold(reason))
        for kind in dict.fromkeys(self.kinds):
            kls = [o.marginal for k, o in zip(self.kinds, outcomes, strict=True) if k == kind]
            requests = f"{kind} requests of {self.study.request_size} rows"
            bound = future_request_bound(method, kls, requests, self.confidence)
            if not first.exact:
                bound = bound.withhold("this method's KLs are themselves estimates")
            yield replace(bound, measured=float(np.quantile(kls, 0.95, method="lower")))

    def _distances(self, method: str, q: Gaussian, test_loss: float | None) -> list[Certificate]:
        model, _, prior, rows, _ = retraining = self.retraining
        loss = information_loss(method, q, retraining, self.erased, *self.evidence)
        *to_refit, proved = distance_certificates(method, q, retraining, self.rng, self.confidence)
        eubo = estimated_eubo_bound(model, loss, self.xi, len(self.erased.y), self.confidence)
        n, kl = float(rows.weight.sum()), float(compiled_kl(q, prior))
        fit = float(expected_total_loss(model, q, rows)) / n
        meaning = "log loss on the retained rows + KL(unlearned || prior) / beta"
        irm = Certificate("irm_objective_7", method, "exact", "prior", meaning)
        irm = irm.at(irm_objective(fit, kl, n), training_loss=fit, kl=kl, beta=n)
        proved, eubo = replace(proved, measured=loss.value), replace(eubo, measured=test_loss)
        bracket = kl_bracket(method, q, retraining, self.chains, self.rng)
        return [*to_refit, proved, *bracket, loss, irm, eubo]
