"""Amortized variational unlearning: a trained network corrects the closed-form step."""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType

import jax
import numpy as np

from avu.models.base import Model
from avu.models.logistic import Logistic
from avu.network import second_order, third_order, without_mean
from avu.network.mlp import Parameters, as_function, initial_parameters
from avu.statistics.expansion import Request, expand
from avu.statistics.statistic import Statistic, summarise
from avu.unlearners.base import Unlearner, Update
from avu.values.gaussian import Gaussian
from avu.values.precision import Array
from avu.values.rows import Rows


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Amortized(Unlearner):
    """The mechanism of Jose and Simeone (2021), equation (8), for one rung of T(D).

    If `marginal`, it was trained on (4), and its output is W_l moved by a deterministic map.
    """

    parameters: Parameters
    rung: str = field(metadata={"static": True})
    marginal: bool = field(default=False, metadata={"static": True})

    name = "avu"

    @classmethod
    def untrained(
        cls, rung: str, width: int, depth: int, seed: int, marginal: bool = False
    ) -> "Amortized":
        sizes = count_invariants(rung), _correction(rung).N_OUTPUTS
        return cls(initial_parameters(*sizes, width, depth, seed), rung, marginal)

    @property
    def needs(self) -> str:
        return self.rung

    def moves_draws(self, rung: str) -> bool:
        return self.marginal

    def network(self) -> Callable[[Array], Array]:
        return as_function(self.parameters)

    def update(self, model: Model, draw: Array, statistic: Statistic, request: Request) -> Update:
        expansion = expand(model, draw, statistic.lowered(self.rung), request)
        result = _correction(self.rung).correct(expansion, self.network())
        posterior = expansion.gaussian(result.step, result.log_precision)
        return Update(posterior, result.higher, result.log_kl_estimate)


def _correction(rung: str) -> ModuleType:
    return {"cubic": third_order, "gaussian": second_order}.get(rung, without_mean)


def count_invariants(rung: str) -> int:
    """The network's number of inputs, which is the same for every model and every size."""
    counts = []

    def record(invariants: Array) -> Array:
        counts.append(invariants.size)
        return jax.numpy.zeros(_correction(rung).N_OUTPUTS)

    def trace(prior: Gaussian, rows: Rows) -> Array:
        statistic = summarise.__wrapped__(rung, Logistic(), 1.0, prior, prior, rows)
        expansion = expand(Logistic(), prior.mean, statistic, Request(rows, prior))
        return _correction(rung).correct(expansion, record).step

    jax.eval_shape(trace, Gaussian.isotropic(1, 1.0), Rows.of(np.ones((1, 1)), np.ones(1)))
    return counts[0]
