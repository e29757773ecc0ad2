"""T(D): what is kept of the data. Its size does not depend on the number of rows."""

import math
from dataclasses import dataclass, field, replace

import jax

from avu.core.arrays import Array
from avu.core.gaussian import Gaussian
from avu.core.rows import Rows
from avu.errors import InputError
from avu.models.model import Higher, Model
from avu.runtime.compilation import compiled
from avu.unlearners.sketch import Sketch

# Each rung stores everything that the one before it does.
RUNGS = ("none", "curvature", "gaussian", "cubic")
# The third derivative takes 16 MB at this size, and each request rewrites it.
MAX_CUBIC_PARAMETERS = 128


def rung_height(rung: str) -> int:
    if rung not in RUNGS:
        raise InputError(f"unknown statistic {rung!r}; choose from {', '.join(RUNGS)}")
    return RUNGS.index(rung)


def holds_mean(rung: str) -> bool:
    return rung_height(rung) >= rung_height("gaussian")


def statistic_size(rung: str, n_parameters: int) -> int:
    """How many distinct numbers a rung takes from the data."""
    matrix = math.comb(n_parameters + 1, 2)
    sizes = (1, matrix, n_parameters, math.comb(n_parameters + 2, 3) + matrix)
    return sum(sizes[: rung_height(rung) + 1])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class State:
    """The parts above the statistic's rung are None. `smoothing` is the learner's."""

    n_rows: Array
    prior: Gaussian
    precision: Array
    mean: Array
    higher: Higher | Sketch | None
    smoothing: float = field(metadata={"static": True})

    @property
    def rung(self) -> str:
        return RUNGS[sum(part is not None for part in (self.precision, self.mean, self.higher))]

    @property
    def kind(self) -> str:
        """The rung, or "sketch" if its third derivative is of low rank."""
        partial = isinstance(self.higher, Sketch) and self.higher.coverage < 1
        return "sketch" if partial else self.rung

    @property
    def posterior(self) -> Gaussian:
        if self.mean is None:
            raise InputError(f"the {self.rung!r} statistic holds no posterior mean")
        return Gaussian(self.mean, self.precision)

    def lowered(self, rung: str) -> "State":
        """Drop whatever lies above `rung`."""
        dropped = ("precision", "mean", "higher")[rung_height(rung) :]
        return replace(self, **dict.fromkeys(dropped))  # type: ignore[arg-type]


@compiled(0, 1, 2)
def summarise(
    rung: str, model: Model, smoothing: float, prior: Gaussian, posterior: Gaussian, rows: Rows
) -> State:
    """Compute T(D) from a converged fit, in at most one more pass over the rows."""
    higher = None
    if rung == "cubic":
        at = posterior.mean, smoothing * posterior.covariance
        higher = model.with_penalty(model.higher(*at, rows), *at)
    whole = State(rows.weight.sum(), prior, posterior.precision, posterior.mean, higher, smoothing)
    return whole.lowered(rung)
