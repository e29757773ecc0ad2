"""Calibrate `kl_estimate` for the shipped weights, on simulated tasks that training never drew.

Half of the tasks set the two constants, and the other half measure their coverage.
"""

import argparse
import json
from dataclasses import replace

import jax
import numpy as np

from avu.core.arrays import Status
from avu.core.gaussian import compiled_kl
from avu.learners.variational import FIT_ERROR, Variational
from avu.models.catalogue import MODELS
from avu.runtime.compilation import double_precision
from avu.training.simulation import Shape, Simulator
from avu.training.tasks import KINDS, Sampler, Split
from avu.unlearners.amortized import shipped_weights
from avu.unlearners.estimate import CALIBRATION, Calibration, Drift, growth
from avu.unlearners.state import Statistic

COVERAGE, CHAIN_COVERAGE = 0.99, 0.97
# Few simulated chains erase one class or region throughout, and those that do need this much.
LEAST_COHERENCE = 0.4
# With each shape, the number of tables to draw.
SHAPES = ((Shape(16, 768, 128, 1, classes=3), 200), (Shape(56, 768, 128, 1, classes=4), 60))
REQUESTS_PER_TABLE, LINKS = 4, 24

# The network's guess and the growth of old errors at each link, and the final true KL.
Trial = tuple[list[tuple], float]


def run_trials(name: str, rung: str) -> tuple[list[Trial], list[Trial]]:
    """Single requests, and long chains of them."""
    network, learner = shipped_weights(name, rung).unlearner, Variational(1e-13)
    singles: list[Trial] = []
    chains: list[Trial] = []
    for number, (shape, count) in enumerate(SHAPES):
        rng, model = Split.CALIBRATION.rng(0, number), MODELS[name].with_classes(shape.classes)
        single = Sampler(model, Variational(), Statistic(rung), Simulator(), shape, KINDS, 0.3)
        chain = replace(single, shape=replace(shape, links=LINKS))
        for _ in range(count):
            table = single.table(rng)
            for sampler in [single] * REQUESTS_PER_TABLE + [chain]:
                (batch,) = jax.device_get(list(sampler.batches(rng, [table], 1)))
                task, links = jax.tree.map(lambda part: part[0], batch), []
                statistic = task.statistic
                for link in range(sampler.shape.links):
                    request = jax.tree.map(lambda part, link=link: part[link], task.requests)
                    new, result = jax.device_get(network.unlearn(model, statistic, request))
                    links.append((float(result.log_kl_guess), growth(statistic, new)))
                    statistic = new
                refit = learner.fit(model, request.prior, task.retained, table.posterior)
                # A failed request is refused, so it gets no estimate that could be wrong.
                if int(result.status) == Status.OK and refit.squared_gradient_norm < FIT_ERROR:
                    kl = float(compiled_kl(result.posterior, refit.posterior))
                    (singles if sampler is single else chains).append((links, kl))
    return singles, chains


def ratios(trials: list[Trial], calibration: Calibration) -> np.ndarray:
    """Each trial's estimate over its true KL."""
    estimates = []
    for links, _ in trials:
        drift = Drift()
        for guess, factor in links:
            drift = drift.after(calibration.step_estimate(guess), factor)
        estimates.append(drift.kl(calibration.coherence))
    return np.array(estimates) / [kl for _, kl in trials]


def least(trials: list[Trial], candidates: list[Calibration], coverage: float) -> Calibration:
    covering = (c for c in candidates if np.mean(ratios(trials, c) >= 1) >= coverage)
    return next(covering, candidates[-1])


@double_precision()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    everything = [f"{name}-{rung}" for name in MODELS for rung in ("cubic", "gaussian")]
    parser.add_argument("weights", nargs="*", default=everything)
    for key in parser.parse_args().weights:
        singles, chains = run_trials(*key.split("-"))
        margins = np.geomspace(1, 100, 41).round(2).tolist()
        chosen = least(singles[::2], [Calibration(margin, 0.0) for margin in margins], COVERAGE)
        coherences = np.geomspace(LEAST_COHERENCE, 1, 5).round(3).tolist()
        candidates = [chosen._replace(coherence=coherence) for coherence in coherences]
        chosen = least(chains[::2], candidates, CHAIN_COVERAGE)
        constants = json.loads(CALIBRATION.read_text()) if CALIBRATION.exists() else {}
        CALIBRATION.write_text(
            json.dumps({**constants, key: chosen._asdict()}, indent=2, sort_keys=True) + "\n"
        )
        for label, trials in (("requests", singles[1::2]), ("chains", chains[1::2])):
            held_out = ratios(trials, chosen)
            print(
                f"{key} {chosen}: covers {np.mean(held_out >= 1):.1%} of {len(trials)} {label}, "
                f"median ratio {np.median(held_out):.3g}",
                flush=True,
            )


if __name__ == "__main__":
    main()
