"""A Bayesian softmax head on frozen features, against its refit."""

import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
import numpy as np

from avu import functional as F
from avu.certificates.certificate import Retraining, attacker_limit
from avu.certificates.rerun import kl_to_refit
from avu.core.arrays import Design, Status, require_ok
from avu.core.gaussian import Gaussian
from avu.core.rows import Rows
from avu.learners.variational import Variational
from avu.models.softmax import Softmax
from avu.reports.report import Findings, MethodRow, Report, Table, kl_summary
from avu.research.config import Config, Head
from avu.research.experiments.jobs import Recipe
from avu.research.experiments.settings import instantiate
from avu.research.training.tasks import Split
from avu.scrubbing.classifier import Classifier, Sgd
from avu.scrubbing.networks import Mlp
from avu.tables.arrays import read_labelled, with_test_rows
from avu.tables.table import check_limit
from avu.unlearners.policy import Policy

_Result = TypeVar("_Result")
# Chosen by hand: one precision matrix of this width takes about 290 MB.
_MAX_PARAMETERS = 6000
# A rough fit to a few of the rows saves passes over all of them. Both are chosen by hand.
_PILOT_ROWS, _PILOT_PASSES = 8192, 12


class HeadRecipe(Recipe):
    """T(D) is the Gaussian alone, and `avu` is the shipped network. Nothing is trained."""

    def __init__(self, config: Config):
        super().__init__(config)
        assert isinstance(config.recipe, Head)
        data = read_labelled(str(config.data.path or config.data.name))
        self._name, self._model, width = data.name, Softmax(data.n_classes), config.recipe.extractor
        size = data.n_classes * (1 + (width or data.train.x.shape[1]))
        remedy = "use fewer features, or set recipe.extractor"
        check_limit(size, _MAX_PARAMETERS, "parameters in the head", remedy)
        self._learner = instantiate(config.learner)
        rng = Split.EVALUATION.rng(config.requests.seed, 0)
        parts = with_test_rows(data, config.data.test_fraction, rng)
        features = [part.x for part in parts]
        if width:
            features = _extracted(parts, width, data.n_classes, config.seed)
        # One scale for all: standardising a unit that is rarely active would make it an outlier.
        centre, scale = features[0].mean(0), np.sqrt(features[0].var(0).mean()) or 1.0
        self._rows, self._test = (
            Rows.of(np.column_stack([np.ones(len(x)), (x - centre) / scale]), part.y)
            for x, part in zip(features, parts, strict=True)
        )
        self._prior = Gaussian.isotropic(size, config.data.prior_scale)

    def report(self) -> Report:
        model, learner, rows, prior = self._model, self._learner, self._rows, self._prior
        n = len(rows.y)
        m = int(np.clip(round(self.config.requests.fraction * n), 1, n - 1))
        pilot = rows.take(slice(_PILOT_ROWS))
        mean, precision = Variational(1.0, _PILOT_PASSES).fit(model, prior, pilot).posterior
        start = Gaussian(mean, prior.precision + (precision - prior.precision) * n / len(pilot.y))
        learn = partial(F.learn, model, prior=prior, learner=learner, statistic="gaussian")
        state, fit = learn(rows, start=start)
        require_ok(fit.status, "the head's fit")
        retained = rows.take(slice(m, None)).padded(n)  # the rows are shuffled
        (_, refit), seconds = _timed(lambda: learn(retained, start=fit.posterior))
        require_ok(refit.status, "the head's refit")
        retraining = Retraining(model, learner, prior, retained, refit)
        erased, policy, methods, certificates = rows.take(slice(m)), Policy(), {}, []
        for method in (*self.baselines().values(), policy.serving(model, state)):
            run = partial(F.unlearn, model, state, erased, unlearner=method)
            (_, result), elapsed = [_timed(run) for _ in range(2)][1]  # the first call compiles
            kl = kl_to_refit(method.name, result.posterior, retraining)
            kl = kl if result.status == Status.OK else kl.at(np.inf)
            methods[method.name] = self._row(result.posterior, kl.value, elapsed)
            certificates += [kl, attacker_limit(kl)]
        methods["retrain"] = self._row(refit.posterior, 0.0, seconds)
        notes = [
            "Only the head is unlearnt. The feature extractor is not: whatever it learnt from the "
            "erased rows stays in it, and so does the features' centre and scale.",
            f"retrain is a refit from the old fit, in {int(refit.n_passes)} passes. "
            "It is the reference.",
        ]
        for note in policy.notes(model, state, policy.objection(model, state, erased.weight)):
            notes.append(f"avu is used outside its range here: {note.partition(': ')[2]}.")
        table = Table(
            "KL to the refit between the heads' weights, in nats. Test error is at the mean.",
            ["method", "KL", "test error", "seconds"],
            [[name, r["kl_median"], r["error_test"], r["seconds"]] for name, r in methods.items()],
        )
        head = f"{self._name}: a softmax head with {prior.mean.size} parameters."
        findings = Findings(f"{head} {m} of {n} rows are erased.", notes, [table], [])
        return {"methods": methods, "certificates": certificates, "findings": findings}

    def _row(self, q: Gaussian, kl: float | None, seconds: float) -> MethodRow:
        row = kl_summary([np.inf if kl is None else kl])
        logits = self._test.x @ q.mean.reshape(self._model.n_classes, -1).T
        error = 1.0 if row["failed"] else float((logits.argmax(1) != self._test.y).mean())
        return row | {"error_test": error, "seconds": seconds}


def _extracted(parts: tuple[Rows, Rows], width: int, n_classes: int, seed: int) -> list[Design]:
    """The hidden layer of an MLP that is trained on all the training rows."""
    network = Classifier(partial(Mlp, hidden=(width,)), parts[0].x.shape[1], n_classes)
    (weights,) = Sgd(network, 3, 64, 0.05, 1e-4).ensemble(parts[0], np.array([seed]))
    taps = [0.0] * len(network.dense)
    return [np.asarray(network.tapped(weights, part.x, taps)[1][-1], float) for part in parts]


def _timed(work: Callable[[], _Result]) -> tuple[_Result, float]:
    start = time.perf_counter()
    return jax.device_get(work()), time.perf_counter() - start
