"""How large an estimate a request may leave, and where the remaining rows are if it is larger."""

import math
import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from avu.core.digits import rounded_up
from avu.core.errors import InputError, ToleranceError
from avu.store.ledger import Ledger
from avu.store.recognition import Recognised, remaining_rows
from avu.tables.table import Table

# In nats. Past it, one draw of the parameters may well tell the model from a refit.
DEFAULT_TOLERANCE = 1.0


@dataclass(frozen=True)
class Tolerance:
    """What a request may leave, and what can mend it.

    Attributes:
        asked: The caller's own tolerance, if any.
        by_default: Whether the default method serves the request. A method that is asked for by
            name has no tolerance of its own, so that a comparison sees it fail.
        retained: Exactly the rows that stay.
        source: A table that may hold them all, among others.
    """

    asked: float | None
    by_default: bool
    retained: Iterable[Table] | None = None
    source: Any = None

    def __post_init__(self) -> None:
        given: object = self.asked
        if given is not None and not (isinstance(given, numbers.Real) and float(given) >= 0):
            raise InputError(f"tolerance must be a number of nats, at least zero, not {given!r}")

    @property
    def limit(self) -> float:
        if self.asked is not None:
            return float(self.asked)
        return DEFAULT_TOLERANCE if self.by_default else math.inf

    def breach(self, estimate: float) -> str | None:
        """Why a result with this accumulated estimate is not accepted, if it is not."""
        if estimate <= self.limit:
            return None
        coarse = rounded_up(estimate, 1)  # a note is logged
        return f"the estimate of up to {coarse:g} nats is past the tolerance of {self.limit:g}"

    def remaining(self, ledger: Ledger, erased: Recognised) -> Iterable[Table] | None:
        """The rows that stay, if the request came with all of them."""
        if self.retained is not None or self.source is None:
            return self.retained
        return remaining_rows(ledger, self.source, erased)

    def require_remaining(
        self, ledger: Ledger, erased: Recognised, cause: str, repair: str
    ) -> Iterable[Table]:
        """The same, for a request that cannot be served without them."""
        if (rows := self.remaining(ledger, erased)) is not None:
            return rows
        lacking = "The source lacks some of the rows that stay. " * (self.source is not None)
        raise ToleranceError(
            f"{cause}; nothing was changed. {lacking}"
            f"Give the remaining rows with --retained to {repair}"
        )
