"""Tunes the untrained flow's damping on simulated tasks: python -m benchmarks.flow_damping

The tasks are those that the shipped flow trains on. Each constant in turn is multiplied or divided
by 2, for as long as that lowers the geometric mean of the KL to the exact posterior.
"""

import functools

import jax
import numpy as np

from avu.core.compilation import compiled, double_precision
from avu.models.family import Family
from avu.research.experiments.amortized import build_samplers, study_of
from avu.research.experiments.launch import composed
from avu.research.experiments.settings import checked
from avu.research.training.flow import FlowLoss, unlearned_states
from avu.research.training.objective import EXACT_KL_FLOOR
from avu.research.training.tasks import Split, Task
from avu.statistics.state import State
from avu.unlearners.flow.coefficients import Damping
from avu.unlearners.gaussian import Cubic

_STEPS = 12


@compiled(0)
def kls(model: Family, damping: Damping, tasks: Task, states: State) -> jax.Array:
    scores = functools.partial(FlowLoss(512, 0.0).scores, model, None, damping)
    return jax.vmap(scores)(tasks, states).kl_estimate


@double_precision()
def tune() -> None:
    config = checked(composed(["experiment=flow", "evaluation.cache_dir=null"]))
    rng, batches = Split.CALIBRATION.rng(0), []
    for sampler in build_samplers(config, study_of(config), 1)[0]:
        count = _STEPS // sampler.every
        tables = [sampler.table(rng) for _ in range(count * sampler.batch_size)]
        for tasks in sampler.batches(rng, tables, count):
            batches.append((sampler.model, tasks, unlearned_states(sampler.model, Cubic(), tasks)))

    @functools.cache
    def score(damping: Damping) -> float:
        short = Damping(*map(np.float32, damping))
        found = np.concatenate([kls(model, short, *batch) for model, *batch in batches])
        mean = np.exp(np.nanmean(np.log(found + EXACT_KL_FLOOR)))
        print(f"{damping}: {mean:.4g} nats over {len(found)} tasks", flush=True)
        return mean

    best, last = Damping(), None
    while best != last:
        last = best
        for name in Damping._fields:
            tried = [best._replace(**{name: getattr(best, name) * k}) for k in (0.5, 2)]
            # A gain of under a thousandth is not worth following.
            best = min(
                [best, *tried], key=lambda each, best=best: score(each) * 1.001 ** (each != best)
            )
    print("Best:", best)


if __name__ == "__main__":
    tune()
