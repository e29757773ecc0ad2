"""The training loop."""

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import numpy as np
from threadpoolctl import threadpool_limits

from avu.errors import ConvergenceError
from avu.network.mlp import Parameters
from avu.tasks.sampler import Split
from avu.training.optimiser import Optimiser, TrainState
from avu.values.precision import double_precision

Metrics = dict[str, float]
# A named pair: each task's loss, and its KL.
Scores = Any


class TaskSource(Protocol):
    """`table` does the costly part of a task, which several steps then share."""

    @property
    def model(self) -> Any: ...

    @property
    def batch_size(self) -> int: ...

    def table(self, rng: np.random.Generator) -> Any: ...

    def batch(self, rng: np.random.Generator, tables: Sequence[Any]) -> Any: ...


class Loss(Protocol):
    def gradient(
        self, model: Any, parameters: Parameters, tasks: Any
    ) -> tuple[Parameters, Scores]: ...


@dataclass(frozen=True)
class Trainer:
    """Trains in rounds. Each round draws fresh tables, and each step draws fresh requests.

    Every random stream is named by its seed, round and shape, so a run that resumes at the
    start of a round repeats an unbroken run exactly.
    """

    samplers: Sequence[TaskSource]
    objective: Loss
    optimiser: Optimiser
    seed: int
    steps_per_round: int
    requests_per_table: int
    validation_batches: int
    threads: int = 2

    def rounds(
        self, state: TrainState, on_step: Callable[[], Any]
    ) -> Iterator[tuple[TrainState, Metrics]]:
        """Yield the state and its metrics after each round."""
        # Idle BLAS threads spin, and would take a core from the other shapes.
        with ThreadPoolExecutor(self.threads) as pool, threadpool_limits(1, "blas"):

            def each_shape(work: Callable[..., Any], *arguments: Sequence[Any]) -> list[Any]:
                # Small matrix products keep one core busy, so shapes run side by side.
                return list(pool.map(double_precision()(work), self.samplers, *arguments))

            validation = each_shape(self._validation_tasks, self._streams(Split.VALIDATION, 0))
            while (first := int(state.step)) < self.optimiser.steps:
                steps = min(self.steps_per_round, self.optimiser.steps - first)
                streams, skipped = self._streams(Split.TRAINING, first), int(state.skipped)
                tables = each_shape(functools.partial(self._tables, steps), streams)
                seen: list[Scores] = []
                for _ in range(steps):
                    results = each_shape(
                        functools.partial(self._gradient, state.parameters), streams, tables
                    )
                    with double_precision():
                        state = self.optimiser.step(state, [gradient for gradient, _ in results])
                    seen.extend(scores for _, scores in results)
                    on_step()
                if int(state.skipped) - skipped == steps:
                    raise ConvergenceError(
                        f"no step after {first} was finite; lower training.learning_rate"
                    )
                held_out = each_shape(
                    functools.partial(self._validate, state.parameters), validation
                )
                metrics = _summary("train", seen) | _summary(
                    "validation", [s for part in held_out for s in part]
                )
                yield state, {"step": first + steps, "skipped_steps": int(state.skipped), **metrics}

    def _streams(self, split: Split, step: int) -> list[np.random.Generator]:
        return [split.rng(self.seed, step, shape) for shape in range(len(self.samplers))]

    def _tables(self, steps: int, sampler: TaskSource, rng: np.random.Generator) -> list[Any]:
        count = -(-steps * sampler.batch_size // self.requests_per_table)
        return [sampler.table(rng) for _ in range(count)]

    def _gradient(
        self,
        parameters: Parameters,
        sampler: TaskSource,
        rng: np.random.Generator,
        tables: list[Any],
    ) -> tuple[Parameters, Scores]:
        result = self.objective.gradient(sampler.model, parameters, sampler.batch(rng, tables))
        return jax.block_until_ready(result)

    def _validation_tasks(self, sampler: TaskSource, rng: np.random.Generator) -> list[Any]:
        tables = self._tables(3 * self.validation_batches, sampler, rng)
        return [sampler.batch(rng, tables) for _ in range(self.validation_batches)]

    def _validate(
        self, parameters: Parameters, sampler: TaskSource, batches: list[Any]
    ) -> list[Scores]:
        # The gradient is thrown away, which costs less than compiling a second program.
        return [self.objective.gradient(sampler.model, parameters, batch)[1] for batch in batches]


def _summary(split: str, scores: list[Scores]) -> Metrics:
    """Averages over the tasks that worked, beside the share that did not."""
    loss_name, kl_name = scores[0]._fields
    loss, kl = (np.concatenate(part) for part in zip(*jax.device_get(scores), strict=True))
    worked = np.isfinite(loss) & np.isfinite(kl)
    metrics = {"failed_share": 1 - worked.mean()}
    if worked.any():
        metrics |= {
            f"{loss_name}_mean": loss[worked].mean(),
            f"{kl_name}_geometric_mean": np.exp(np.log(kl[worked] + 1e-12).mean()),
        }
    return {f"{split}/{name}": float(value) for name, value in metrics.items()}
