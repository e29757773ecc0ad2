"""A Bayesian softmax head on frozen features, against its refit."""

import functools
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import jax
import numpy as np

from avu import functional as F
from avu.certificates.certificate import Retraining, attacker_limit
from avu.certificates.rerun import kl_to_refit
from avu.config import Config, Head
from avu.core.arrays import Array, Status, require_ok
from avu.core.gaussian import Gaussian
from avu.core.rows import Rows
from avu.experiments.jobs import Recipe, Report
from avu.experiments.settings import instantiate
from avu.learners.variational import Variational
from avu.models.softmax import Softmax
from avu.reports.report import Findings, Table
from avu.scrubbing.classifier import Classifier, Mlp, Sgd
from avu.tables.arrays import read_labelled, with_test_rows
from avu.tables.table import check_limit
from avu.training.tasks import Split
from avu.unlearners.policy import Policy

_MAX_PARAMETERS = 6000
# A rough fit to a few of the rows saves passes over all of them.
_PILOT_ROWS, _PILOT_PASSES = 8192, 12


class HeadRecipe(Recipe):
    """T(D) is the Gaussian alone, and `avu` is the shipped network. Nothing is trained."""

    def __init__(self, config: Config):
        super().__init__(config)
        assert isinstance(config.recipe, Head)
        data, width = (
            read_labelled(str(config.data.path or config.data.name)),
            config.recipe.extractor,
        )
        size = data.n_classes * (1 + (width or data.train.x.shape[1]))
        check_limit(
            size,
            _MAX_PARAMETERS,
            "parameters in the head",
            "use fewer features, or set recipe.extractor",
        )
        self._name, self._model, self._learner = (
            data.name,
            Softmax(data.n_classes),
            instantiate(config.learner),
        )
        parts = with_test_rows(
            data,
            config.data.test_fraction,
            Split.EVALUATION.rng(config.requests.seed, 0),
        )
        features = (
            [part.x for part in parts]
            if width is None
            else _extracted(parts, width, data.n_classes, config.seed)
        )
        # One scale for all: standardising a unit that is rarely active would make it an outlier.
        centre, scale = features[0].mean(0), np.sqrt(features[0].var(0).mean()) or 1.0
        self._rows, self._test = (
            Rows.of(np.column_stack([np.ones(len(x)), (x - centre) / scale]), part.y)
            for x, part in zip(features, parts, strict=True)
        )
        self._prior = Gaussian.isotropic(size, config.data.prior_scale)

    def report(self) -> Report:
        model, rows, prior = self._model, self._rows, self._prior
        n = len(rows.y)
        m = int(np.clip(round(self.config.requests.fraction * n), 1, n - 1))
        pilot = rows.take(slice(_PILOT_ROWS))
        mean, precision = Variational(1.0, _PILOT_PASSES).fit(model, prior, pilot).posterior
        start = Gaussian(mean, prior.precision + (precision - prior.precision) * n / len(pilot.y))
        options: dict[str, Any] = {
            "prior": prior,
            "learner": self._learner,
            "statistic": "gaussian",
        }
        state, fit = F.learn(model, rows, start=start, **options)
        require_ok(fit.status, "the head's fit")
        retained = rows.take(slice(m, None)).padded(n)  # the rows are shuffled
        (_, refit), seconds = _timed(
            lambda: F.learn(model, retained, start=fit.posterior, **options)
        )
        require_ok(refit.status, "the head's refit")
        retraining = Retraining(model, self._learner, prior, retained, refit)
        erased, policy, methods, certificates = rows.take(slice(m)), Policy(), {}, []
        for method in (*self.baselines().values(), policy.serving(model, state)):
            run = functools.partial(F.unlearn, model, state, erased, unlearner=method)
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
            [
                [name, row["kl_median"], row["error_test"], row["seconds"]]
                for name, row in methods.items()
            ],
        )
        description = (
            f"{self._name}: a softmax head with {prior.mean.size} parameters. "
            f"{m} of {n} rows are erased."
        )
        findings = Findings(description, notes, [table], [])
        return {
            "methods": methods,
            "certificates": list(map(asdict, certificates)),
            "findings": findings.plain(),
        }

    def _row(self, q: Gaussian, kl: float | None, seconds: float) -> dict[str, Any]:
        logits = self._test.x @ q.mean.reshape(self._model.n_classes, -1).T
        failed = kl is None or not np.isfinite(kl)
        return {
            **dict.fromkeys(("kl_median", "kl_mean", "kl_max"), np.inf if failed else kl),
            "failed": int(failed),
            "requests": 1,
            "error_test": 1.0 if failed else float((logits.argmax(1) != self._test.y).mean()),
            "seconds": seconds,
        }


def _extracted(parts: tuple[Rows, Rows], width: int, n_classes: int, seed: int) -> list[Array]:
    """The hidden layer of an MLP that is trained on all the training rows."""
    network = Classifier(functools.partial(Mlp, hidden=(width,)), parts[0].x.shape[1], n_classes)
    (weights,) = Sgd(network, 3, 64, 0.05, 1e-4).ensemble(parts[0], np.array([seed]))
    return [
        np.float64(network.tapped(weights, part.x, [0.0] * len(network.dense))[1][-1])
        for part in parts
    ]


def _timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return jax.device_get(work()), time.perf_counter() - start
