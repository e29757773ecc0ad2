"""Amortized variational unlearning: a trained network as an unlearner, and its file."""

import functools
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from avu.archive import read_archive, write_archive
from avu.core.arrays import Array
from avu.core.gaussian import Gaussian
from avu.core.rows import Rows
from avu.errors import InputError
from avu.models.glm import Logistic
from avu.models.model import Model
from avu.unlearners import structured, third_order
from avu.unlearners.draw_map import DrawMap
from avu.unlearners.expansion import Request, expand
from avu.unlearners.invariants import (
    Parameters,
    as_arrays,
    as_function,
    from_arrays,
    initial_parameters,
)
from avu.unlearners.state import State, summarise
from avu.unlearners.unlearner import Unlearner, Update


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
        sizes = count_invariants(rung), _correction(rung)[1]
        return cls(initial_parameters(*sizes, width, depth, seed), rung, marginal)

    @property
    def needs(self) -> str:
        return self.rung

    def moves_draws(self, rung: str) -> bool:
        return self.marginal

    def network(self) -> Callable[[Array], Array]:
        return as_function(self.parameters)

    def update(self, model: Model, draw: Array, statistic: State, request: Request) -> Update:
        expansion = expand(model, draw, statistic.lowered(self.rung), request)
        result = _correction(self.rung)[0](expansion, self.network())
        posterior = expansion.gaussian(result.step, result.log_precision)
        return Update(posterior, result.higher, result.log_kl_estimate)


def _correction(rung: str) -> tuple[Callable[..., Any], int]:
    return {
        "cubic": (third_order.correct, third_order.N_OUTPUTS),
        "gaussian": (structured.correct_newton, structured._NEWTON_OUTPUTS),
    }.get(rung, (structured.correct_draw, structured._DRAW_OUTPUTS))


def count_invariants(rung: str) -> int:
    """The network's number of inputs, which is the same for every model and every size."""
    counts = []

    def record(invariants: Array) -> Array:
        counts.append(invariants.size)
        return jax.numpy.zeros(_correction(rung)[1])

    def trace(prior: Gaussian, rows: Rows) -> Array:
        statistic = summarise.__wrapped__(rung, Logistic(), 1.0, prior, prior, rows)
        expansion = expand(Logistic(), prior.mean, statistic, Request(rows, prior))
        return _correction(rung)[0](expansion, record).step

    jax.eval_shape(trace, Gaussian.isotropic(1, 1.0), Rows.of(np.ones((1, 1)), np.ones(1)))
    return counts[0]


# The version also fixes the meaning of the network's inputs and outputs.
_KIND, _VERSION = "weights", 1
FILE_NAME = "weights.npz"


@dataclass(frozen=True)
class Provenance:
    """The likelihood, the learner and the range of tasks that a network was trained on."""

    model: str
    learner: str
    simulated: bool
    max_parameters: int
    min_rows: int
    max_fraction: float

    def objection(
        self, n_parameters: int, n_rows: int, n_erased: int, any_width: bool = False
    ) -> str | None:
        """Why a request is outside the trained range, if it is. A tenth over is let through."""
        if n_parameters > self.max_parameters and not any_width:
            return f"the network was trained on at most {self.max_parameters} parameters"
        if n_rows < 0.9 * self.min_rows:
            return f"the network was trained on at least {self.min_rows} rows"
        if n_rows < n_parameters:
            return "the network was not trained on more parameters than rows"
        if n_erased > 1.1 * self.max_fraction * n_rows:
            return (
                f"the network was trained to erase at most {self.max_fraction:.0%} of the rows at "
                "once"
            )
        return None


class Weights(NamedTuple):
    unlearner: Amortized
    provenance: Provenance

    def parts(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """A header and arrays, for an archive."""
        network = self.unlearner
        header = {
            "rung": network.rung,
            "marginal": network.marginal,
            "provenance": asdict(self.provenance),
        }
        return header, as_arrays(network.parameters)

    @classmethod
    def from_parts(cls, header: dict[str, Any], arrays: dict[str, Any]) -> "Weights":
        network = Amortized(from_arrays(arrays), header["rung"], header["marginal"])
        return cls(network, Provenance(**header["provenance"]))

    def save(self, path: Path) -> None:
        write_archive(path, _KIND, _VERSION, *self.parts())


def load_weights(path: Path) -> Weights:
    """Read a weights file, or the one in a run folder."""
    path = path / FILE_NAME if path.is_dir() else path
    parts = read_archive(path, _KIND, _VERSION)
    try:
        return Weights.from_parts(*parts)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"the weights file {path} is corrupt; train it again") from error


FOLDER = Path(__file__).parents[1] / "shipped"


@functools.cache
def shipped_weights(model: str, rung: str) -> Weights | None:
    if not (path := FOLDER / f"{model}-{rung}.npz").exists():
        return None
    weights = load_weights(path)
    return weights._replace(unlearner=jax.device_put(weights.unlearner))


@functools.cache
def shipped_draw_map(model: str) -> DrawMap:
    """The closed form, for a model that has no trained map."""
    path = FOLDER / f"{model}-draws.npz"
    return jax.device_put(DrawMap.load(path)) if path.exists() else DrawMap()
