"""Calibrate `kl_estimate` for each model and statistic, on fresh simulated tasks.

Many of their tables are misspecified. Half of them set the margin, and the other half measure it.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from threadpoolctl import threadpool_limits

from avu.core.arrays import Status
from avu.core.compilation import double_precision
from avu.core.gaussian import compiled_kl
from avu.learners.variational import Variational
from avu.models.catalogue import MODELS
from avu.models.family import Family
from avu.research.training.likelihoods import named_model, source_for
from avu.research.training.simulation import Shape, Simulator
from avu.research.training.tasks import KINDS, Sampler, Split
from avu.statistics.estimate import FIT_ERROR
from avu.statistics.state import Statistic
from avu.unlearners.amortized import ANY_MODEL, shipped_weights
from avu.unlearners.remainder import CALIBRATION, guessed_kl

COVERAGE, RUNGS = 0.96, ("cubic", "gaussian")
SHAPE, TABLES, REQUESTS_PER_TABLE = Shape(24, 512, 64, 1, classes=4), 150, 4
_BINOMIALS = [MODELS[name].with_trials() for name in ("logistic", "probit")]
# Under each name, the models whose tasks calibrate it. The last is for users' own.
CALIBRATED: dict[str, list[Family]] = {
    **{model.name: [model] for model in (*MODELS.values(), *_BINOMIALS)},
    ANY_MODEL: [named_model(name) for name in ("random", "centred", "noncentred_normal")],
}


def trials(model: Family, count: int) -> np.ndarray:
    """Shaped (table, request, rung, the log of the guess or the true KL). A failed request is
    refused, so it has no estimate that could be wrong, and is NaN here.
    """
    model, rng = model.with_classes(SHAPE.classes), Split.CALIBRATION.rng(0)
    learner, source = Variational(1e-14, 300, FIT_ERROR), source_for(model, Simulator())
    sampler = Sampler(model, learner, Statistic(), source, SHAPE, KINDS, 0.3, added_share=0.1)
    found = np.full((count, REQUESTS_PER_TABLE, len(RUNGS), 2), np.nan)
    for of_table in found:
        table = sampler.table(rng)
        for row, batch in zip(of_table, sampler.batches(rng, [table], len(of_table)), strict=True):
            task = jax.tree.map(lambda part: part[0], jax.device_get(batch))
            request = jax.tree.map(lambda part: part[0], task.requests)
            refit = learner.fit(model, request.prior, task.retained, table.posterior)
            for cell, rung in zip(row, RUNGS, strict=True):
                network = shipped_weights(model.name, rung).unlearner
                _, info = jax.device_get(
                    network.unlearn(model, task.statistic.lowered(rung), request)
                )
                if info.status == refit.status == Status.OK:
                    cell[:] = info.log_kl_guess, compiled_kl(info.posterior, refit.posterior)
    return found


def ratios(found: np.ndarray, margin: float) -> np.ndarray:
    """Each request's estimate over its true KL."""
    guesses, kls = found[np.isfinite(found).all(-1)].T
    return (guessed_kl(margin, guesses) + FIT_ERROR) / kls


@double_precision()
def calibrated(name: str) -> dict[str, float]:
    models, margins = CALIBRATED[name], {}
    found = np.concatenate([trials(model, TABLES // len(models)) for model in models])
    candidates = np.geomspace(1, 1000, 121).round(2)
    for rung, of_rung in zip(RUNGS, np.moveaxis(found, 2, 0), strict=True):
        covering = (m for m in candidates if np.mean(ratios(of_rung[::2], m) >= 1) >= COVERAGE)
        margins[f"{name}-{rung}"] = margin = float(next(covering, candidates[-1]))
        held_out = ratios(of_rung[1::2], margin)
        print(
            f"{name}-{rung}: a margin of {margin} covers {np.mean(held_out >= 1):.1%} of "
            f"{len(held_out)} requests, at a median ratio of {np.median(held_out):.3g}; "
            f"{of_rung[1::2, :, 0].size - len(held_out)} more failed",
            flush=True,
        )
    return margins


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(CALIBRATED))
    margins = json.loads(CALIBRATION.read_text())
    with ThreadPoolExecutor(2) as pool, threadpool_limits(1, "blas"):
        for found in pool.map(calibrated, parser.parse_args().models):
            margins |= found
            CALIBRATION.write_text(json.dumps(margins, indent=2, sort_keys=True) + "\n")


if __name__ == "__main__":
    main()
