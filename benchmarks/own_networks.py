"""Networks trained outside avu: python -m benchmarks.own_networks default | digits

`default` compares the methods that read no retained rows, on simulated tasks. `digits` measures the
default and the repair on real rows. Time nothing while other work runs.
"""

import itertools
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from flax import nnx
from jax.flatten_util import ravel_pytree

from avu import functional as F
from avu.core.archive import read_archive
from avu.core.gaussian import IndependentNormal
from avu.core.progress import progress_bar
from avu.core.rows import Rows
from avu.learners.sgd import Sgd
from avu.migrations import scrubber
from avu.models.neural import NeuralClassifier
from avu.research.experiments.jobs import train_job
from avu.research.experiments.launch import composed
from avu.research.experiments.run_folder import RunFolder
from avu.unlearners.invariants import from_arrays
from avu.unlearners.scrubs import baselines
from avu.unlearners.scrubs.descent import AmortizedScrub
from avu.unlearners.unlearner import Request
from benchmarks.network_tasks import KINDS, TASKS, Split, Task, loss, shapes, split, trained

Line = dict[str, Any]
# What the other scrubs are told of the training, which a user could not tell them.
_LEARNER, _DECAY = Sgd(60, 32, 0.1), 1e-3


class Trial:
    """One network, its retraining from the same seed, and the score of other weights."""

    def __init__(self, task: Task, kind: str, seed: int):
        self.rows: Split = split(task, kind, seed)
        self.module = trained(task, *self.rows.whole, seed)
        start = time.perf_counter()
        retrained = trained(task, *self.rows.retained, seed)
        self.seconds = time.perf_counter() - start
        self.graph, self.params = nnx.split(self.module)
        self.wanted = self.predictions(nnx.state(retrained))
        self.untouched = self.kl(self.predictions(self.params))

    def predictions(self, params: Any) -> list[np.ndarray]:
        return [np.asarray(_log_probabilities(self.graph, params, x)) for x, _ in self.rows]

    def kl(self, found: list[np.ndarray]) -> float:
        """KL(found || retrained), as the mean of the erased, retained and test rows' means."""
        pairs = zip(found, self.wanted, strict=True)
        return float(np.mean([(np.exp(p) * (p - q)).sum(1).mean() for p, q in pairs]))

    def score(self, params: Any) -> Line:
        found = self.predictions(params)
        own, other = ((p[-1].argmax(1) != self.rows.test[1]).mean() for p in (found, self.wanted))
        return {"none": self.untouched, "KL": self.kl(found), "error": 100 * (own - other)}


@jax.jit
def _log_probabilities(graph: Any, params: Any, x: Any) -> Any:
    return jax.nn.log_softmax(nnx.merge(graph, params)(x))


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    """The second of two calls, so that compilation is left out as it is from the retrain."""
    work()
    start = time.perf_counter()
    return jax.block_until_ready(work()), time.perf_counter() - start


def served(trial: Trial) -> Iterator[Line]:
    """A request that fails is scored as the network from before it."""
    model = F.network(trial.module, loss)
    state, _ = F.summarize(model, trial.params, *trial.rows.whole)
    first = timed(lambda: F.unlearn(model, state, *trial.rows.erased))
    second = timed(lambda: F.repair(model, first[0][0], *trial.rows.retained))
    for method, ((new, info), seconds) in {"unlearn": first, "repair": second}.items():
        figures = {"time": seconds / trial.seconds, "failed": int(info.status != 0)}
        yield {"method": method} | trial.score(new.params) | figures


def digits() -> pd.DataFrame:
    cases = itertools.product([name for name in TASKS if "digits" in name], KINDS, range(3))
    lines = [
        {"task": name, "kind": kind} | line
        for name, kind, seed in progress_bar("digits", iterable=list(cases))
        for line in served(Trial(TASKS[name], kind, seed))
    ]
    frame = pd.DataFrame(lines).assign(worst=lambda own: own["KL"] / own["none"])
    means = dict.fromkeys(["none", "KL", "error", "time"], "mean")
    table = frame.groupby(["task", "kind", "method"], sort=False)
    return table.agg(means | {"failed": "sum", "worst": "max"}).eval("ratio = KL / none")


class FromFlatRows(nnx.Module):
    """A task's module, for the scrubs that give it flat rows of floats."""

    def __init__(self, task: Task, like: np.ndarray, rngs: nnx.Rngs):
        self.inner, self.shape, self.tokens = task.module(rngs), like.shape[1:], like.dtype != "f"

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(-1, *self.shape)
        return self.inner(jnp.rint(x).clip(0, 99).astype(int) if self.tokens else x)


def trained_scrub() -> Any:
    """Trains the amortized scrub as `experiment=scrub_digits` does, on simulated patterns."""
    with tempfile.TemporaryDirectory() as folder:
        x, y = shapes(np.random.default_rng(99))
        np.savez(path := Path(folder) / "shapes.npz", x=x, y=y)
        run = RunFolder(Path(folder) / "run")
        overrides = ["experiment=scrub_digits", f"data.path={path}", "tracking.mode=disabled"]
        train_job(composed(overrides), run.path, overrides, evaluate=False)
        stored = read_archive(run.weights, "scrubber", scrubber.VERSION)[1]
    return from_arrays(stored)[AmortizedScrub.name]


def scrubs(parameters: Any) -> dict[str, list[Any]]:
    """Each method with the settings that it may choose one from."""
    grid = itertools.product
    return {
        "gradient_ascent": [
            baselines.GradientAscent(*each) for each in grid((0.003, 0.01, 0.03, 0.1), (3, 10, 30))
        ],
        "newton_scrub": [baselines.NewtonScrub(0.0, damping=10.0**-k) for k in range(6)],
        "ssd": [
            baselines.SynapticDampening(*each)
            for each in grid((1.5, 3.0, 10.0, 30.0), (0.3, 1.0, 3.0))
        ],
        "amortized_scrub": [AmortizedScrub(parameters, _LEARNER, budget=44)],
    }


def default(parameters: Any = None) -> pd.DataFrame:
    """The ratio of each method's KL to doing nothing's, at its best setting for that request.

    The scrubs that read the initial weights get others, from the same initialiser.
    """
    methods, lines = scrubs(parameters or trained_scrub()), []
    scrub = jax.jit(
        lambda model, method, *rest: method.unlearn(model, *rest)[0].mean, static_argnums=0
    )
    summarize = jax.jit(
        lambda model, *rest: _LEARNER.summarize(model, *rest, None)[0], static_argnums=0
    )
    for name in progress_bar("default", iterable=[name for name in TASKS if "simulated" in name]):
        task = TASKS[name]
        like = split(task, KINDS[0], 0).test[0]
        model = NeuralClassifier(
            lambda _, __, rngs, task=task, like=like: FromFlatRows(task, like, rngs),
            like[0].size,
            10,
        )
        for kind in KINDS:
            trial, case = Trial(task, kind, 4), {"task": name.split()[-1], "kind": kind}
            lines.append(case | next(served(trial)))
            weights, unravel = ravel_pytree(trial.params)
            whole, erased = (
                Rows.of(x.reshape(len(x), -1), y).padded(size).each(np.float32)
                for (x, y), size in ((trial.rows.whole, 1400), (trial.rows.erased, 192))
            )
            prior = IndependentNormal(model.initial(123), np.float32(_DECAY * len(whole.y)))
            state = summarize(model, prior, weights, whole)
            for method, settings in methods.items():
                for each in settings:
                    new = unravel(scrub(model, each, state, Request(erased, prior)))
                    lines.append(case | trial.score(new) | {"method": method})
    frame = pd.DataFrame(lines).eval("ratio = KL / none").fillna({"ratio": np.inf})
    table = frame.pivot_table("ratio", ["task", "kind"], "method", "min", sort=False)
    table.loc[("all", "geometric mean"), :] = np.exp(np.log(table).mean())
    return table


if __name__ == "__main__":
    print({"default": default, "digits": digits}[sys.argv[1]]().to_string(float_format="%.3g"))
