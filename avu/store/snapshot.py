"""A stored model at one time, and what a request asks of each kind of stored model."""

import abc
import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from avu import functional as F
from avu.core.arrays import Vectors
from avu.core.rows import Rows
from avu.models.prediction import Prediction
from avu.statistics.estimate import AccumulatedError, Remainder
from avu.statistics.state import State
from avu.store.draws import Sampling
from avu.store.posterior import Posterior
from avu.store.preprocessor import Preprocessor
from avu.tables.inference import Roles
from avu.tables.schema import Schema
from avu.unlearners.amortized import Weights
from avu.unlearners.methods import Method
from avu.unlearners.unlearner import Info, Repair, Request, Unlearner

if TYPE_CHECKING:
    from avu.certificates.certificate import Certificate
    from avu.reports.report import Contours

# A JSON header, and named arrays.
Parts = tuple[dict[str, Any], dict[str, Any]]
# From here on, one draw can give an attacker an advantage of over a fifth.
ADVISE_REFIT_ABOVE = 0.1


class PreparedRequest(NamedTuple):
    """The arguments of `functional.unlearn`, and `carry`, which makes its result a snapshot."""

    state: State
    request: Request
    unlearner: Unlearner
    carry: Callable[[State], "Snapshot"]


@dataclass(frozen=True)
class Snapshot(abc.ABC):
    """A state, with the preprocessor that turns a table's rows into its coordinates.

    There is a subclass for each learner's way of being stored. Nothing else in the store asks which
    one it has.

    Attributes:
        max_parameters: The widest model of this kind.
        polishes: Whether the retained rows mend a result by a polish. Otherwise they refit it.
        many_passes: Whether a fit or a polish reads the raw rows many times, a part at a time.
    """

    preprocessor: Preprocessor
    state: State

    max_parameters: ClassVar[int]
    polishes: ClassVar[bool] = False
    many_passes: ClassVar[bool] = False

    # Fitting and storing.

    @classmethod
    def objection(cls, roles: Roles) -> str | None:
        """Names a use of the columns that this kind of model cannot make, if there is one."""
        return None

    @classmethod
    @abc.abstractmethod
    def network(cls, run: Any) -> Weights | None:
        """Loads the network that a user names as the `unlearner`, if they name one."""

    @classmethod
    @abc.abstractmethod
    def fitted(cls, prep: Preprocessor, raw: Iterable[Rows], sampling: Sampling) -> Self:
        """Fits the encoded rows, or raises `ConvergenceError`."""

    @abc.abstractmethod
    def parts(self) -> Parts:
        """Gives what a model file holds of the state, apart from its accumulated error."""

    @classmethod
    @abc.abstractmethod
    def from_parts(cls, prep: Preprocessor, accumulated: AccumulatedError, parts: Parts) -> Self:
        """Undoes `parts`. It raises a built-in exception if they do not fit together."""

    # Requests.

    @abc.abstractmethod
    def method(self, asked: Any, given: Weights | None, own: Weights | None) -> Method:
        """Finds what serves a request, given any network that came with it and the model's own."""

    @abc.abstractmethod
    def prepared(self, after: Preprocessor, raw: Rows, unlearner: Unlearner) -> PreparedRequest:
        """Turns a request into arrays.

        Args:
            after: The preprocessor once the rows have left or joined, with the same columns.
            raw: The encoded rows. Those that join have a negative weight.
            unlearner: That of the method which was asked for.

        Returns:
            What to pass to `functional.unlearn`, and what to do with its result.
        """

    @abc.abstractmethod
    def masked(self, remainder: Remainder, n_erased: int) -> tuple[Self, bool]:
        """Adds the noise that hides a request's residue. The flag says that it falls short."""

    def stand_out(self, raw: Rows) -> bool:
        """Says whether it shows a gross outlier among these encoded rows of the model."""
        return False

    @property
    def outlying_columns(self) -> list[str]:
        """The names of the columns in which it shows a gross outlier."""
        return []

    def polish_hides(self, n_erased: int) -> bool:
        """Says whether a polish removes what noise could not hide of so many rows."""
        return False

    def repaired(self, method: Repair, retained: Iterable[Rows]) -> tuple[Self, Info]:
        """Runs a repair on the encoded rows that stay. Unless its status is 0, drop the result."""
        state, info = F.repair(self.preprocessor.model, self.state, retained, method=method)
        return replace(self, state=state), info

    @abc.abstractmethod
    def reindex(self, prep: Preprocessor) -> Self:
        """Gives it in other columns. No row reads one that goes, and a new one has its prior."""

    def with_columns_of(self, schema: Schema) -> Self:
        """Gives it under a schema with more levels."""
        return self.reindex(self.preprocessor.reindex(schema))

    # Reading it.

    @property
    def marginal(self) -> State:
        """The state of the parameters that have names, if there are any others."""
        return self.state

    def skewed(self, draws: Vectors) -> Vectors:
        """Corrects draws of `marginal` for any skew that is known, although the state lacks it."""
        return draws

    @property
    @abc.abstractmethod
    def statistic(self) -> str:
        """The name of what is kept of the rows."""

    @property
    @abc.abstractmethod
    def posterior(self) -> Posterior:
        """The parameters' mean and covariance, in the raw columns' units."""

    @abc.abstractmethod
    def predicted(self, rows: Rows, level: float) -> Prediction:
        """Predicts rows that are in the fit's coordinates, with intervals of this probability."""

    @abc.abstractmethod
    def influence(self, other: State) -> float:
        """Measures, in nats, how far another state in the same coordinates is from this one."""

    @abc.abstractmethod
    def certificates(
        self, retained: Iterable[Rows], n_erased: int
    ) -> "tuple[tuple[Certificate, ...], Contours]":
        """Refits the encoded rows, and compares. The first certificate is the headline."""

    @functools.cached_property
    def kl_estimate(self) -> float:
        """An upper estimate of the KL to a refit."""
        return float(self.state.kl_estimate)

    @property
    def kl_bound(self) -> float:
        """A proved bound on the KL of one release, which is infinite where there is none."""
        return math.inf

    @property
    def unproved(self) -> bool:
        """Whether the model should have such a bound, and has lost it."""
        return bool(self.preprocessor.settings.noise) and math.isinf(self.kl_bound)

    @property
    def advice(self) -> list[str]:
        """What a receipt tells the owner to do next, if anything."""
        remedy = "refit on the remaining rows" + ", or polish at the next request" * self.polishes
        if self.unproved:
            return [f"the proof's condition fails, so the bound is infinite; {remedy}"]
        return [f"the estimate is large; {remedy}"] * (self.kl_estimate > ADVISE_REFIT_ABOVE)


def require_shapes(arrays: dict[str, Any], shapes: dict[str, tuple[int, ...]]) -> None:
    """Raises `ValueError` unless these arrays of a file are finite float64, with these shapes."""
    for key, shape in shapes.items():
        part = arrays[key]
        if part.shape != shape or part.dtype != np.float64 or not np.isfinite(part).all():
            raise ValueError("an array has the wrong shape or values")
