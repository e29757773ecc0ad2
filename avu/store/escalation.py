"""What becomes of an update: it is accepted, repaired, replaced by a refit, or refused."""

import math
import numbers
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from numpy.linalg import LinAlgError

from avu.core.arrays import Status
from avu.core.digits import rounded_up
from avu.core.errors import InputError, ToleranceError
from avu.statistics.estimate import Remainder
from avu.store.ledger import Ledger
from avu.store.recognition import Recognised, remaining_rows, require_retained
from avu.store.refitting import refit
from avu.store.snapshot import Snapshot
from avu.store.transaction import Transaction
from avu.tables.table import TableParts, each_part
from avu.unlearners.masking import FEW_ROWS
from avu.unlearners.methods import Method
from avu.unlearners.unlearner import Account

# In nats. Past it, one draw of the parameters may well tell the model from a refit.
DEFAULT_TOLERANCE = 1.0
REFIT_WHOLE_TABLE = "refit on the whole table with --allow-changes"
_FUNNEL = (
    "A hierarchy's posterior is a funnel, which a Gaussian follows poorly. If the model can be "
    "written as a formula such as 'y ~ x + (1 + x | group)', fit that, which has no funnel"
)
_OUTLIER = (
    "The model holds a gross outlier in {}, which can make any request hard. If it is an error, "
    "erase its row too"
)
_PARTLY_MASKED = (
    "the model cannot bear enough noise to hide these rows from someone who has its file and the "
    "remaining rows; a refit removes every trace"
)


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
    retained: TableParts | None = None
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

    def remaining(self, ledger: Ledger, erased: Recognised) -> TableParts | None:
        """The rows that stay, if the request came with all of them."""
        if self.retained is not None or self.source is None:
            return self.retained
        return remaining_rows(ledger, self.source, erased)


class Candidate(NamedTuple):
    """The result of an update or a repair, before it is accepted.

    Attributes:
        snapshot: The new model, or None if the method failed.
        account: What ran.
        remainder: What the method left of the rows. It is None if there is nothing to mask.
        objection: Why the result cannot be accepted, whatever its estimate.
    """

    snapshot: Snapshot | None
    account: Account
    remainder: Remainder | None = None
    objection: str | None = None

    def noting(self, *notes: str) -> "Candidate":
        """Gives it with further notes for the receipt."""
        return self._replace(account=replace(self.account, notes=[*self.account.notes, *notes]))

    def masked(self, n_erased: int, stand_out: bool = False) -> "Candidate":
        """Gives it with the secret noise that hides what is left of so many erased rows.

        Many rows get little noise, because they hide one another. They do not hide an outlier, so
        the noise falls short if any of them `stand_out`.
        """
        if self.snapshot is None or self.remainder is None or not n_erased:
            return self
        try:
            snapshot, partial = self.snapshot.masked(self.remainder, n_erased)
        except LinAlgError:  # a result that cannot be whitened cannot be masked, so it is no result
            return Candidate(None, self.account)
        partial |= stand_out and n_erased > FEW_ROWS
        return self._replace(snapshot=snapshot, remainder=None).noting(*[_PARTLY_MASKED] * partial)

    def shortfall(self, tolerance: Tolerance) -> str | None:
        """Says why it cannot be accepted, if it cannot."""
        if self.snapshot is not None:
            return self.objection or tolerance.breach(self.snapshot.kl_estimate)
        figures = " (Pareto k {pareto_k:.2f}, {effective_draws:.0f} effective draws)"
        diagnostics = self.account.diagnostics
        details = figures.format_map(diagnostics) if "pareto_k" in diagnostics else ""
        return f"{self.account.method} gave no valid posterior{details}"


def escalate(
    ledger: Ledger,
    candidate: Candidate,
    method: Method,
    tolerance: Tolerance,
    erased: Recognised | None = None,
) -> Transaction:
    """Accepts an update, repairs it, refits or refuses, in that order of preference.

    A result that failed or is past the tolerance must be mended. One whose rows the noise could not
    hide, or whose proof is lost, is mended only if the request came with the rows that stay.

    Args:
        ledger: The model before the request.
        candidate: The result of the update, already masked.
        method: The one that was asked for. Its own repair, if it has one, runs here.
        tolerance: What is accepted, and where the rows that stay are.
        erased: The rows that leave, or None if rows join.

    Returns:
        The change to make.

    Raises:
        ToleranceError: If the result must be mended, and those rows are not at hand.
    """
    cause, snapshot = candidate.shortfall(tolerance), candidate.snapshot
    exposed = _PARTLY_MASKED in candidate.account.notes and tolerance.by_default
    wanted = cause or exposed or method.repair or snapshot and snapshot.unproved
    retained = tolerance.remaining(ledger, erased) if wanted and erased else None
    if retained is None or erased is None:
        if cause:
            remedy = _remedy(ledger, tolerance, erased)
            raise ToleranceError(f"{cause}; nothing was changed. {remedy}")
        return _accepted(ledger, candidate, erased)
    if (
        snapshot
        and snapshot.polishes
        and (not exposed or snapshot.polish_hides(len(erased.positions)))
    ):
        if cause and not method.repair:
            candidate = candidate.noting(f"polished, because {cause}")
        candidate = _repaired(ledger, candidate, method, tolerance, retained, erased)
        if candidate.snapshot:
            return _accepted(ledger, candidate, erased)
    because = candidate.shortfall(tolerance) or "noise could not hide the rows"
    return refit(ledger, retained, erased, [f"refitted, because {because}"])


def _remedy(ledger: Ledger, tolerance: Tolerance, erased: Recognised | None) -> str:
    if erased is None:
        return f"Check the rows for a gross outlier. If they are right, {REFIT_WHOLE_TABLE}"
    lacking = "Some rows that stay are missing from the source, or were edited there. "
    mend = "to polish or refit" if ledger.snapshot.polishes else "to refit"
    remedy = f"Give the remaining rows with --retained {mend}"
    if names := ledger.snapshot.outlying_columns:
        remedy += f". {_OUTLIER.format(', '.join(map(repr, names[:3])))}"
    if (program := ledger.preprocessor.program) and program.layout.grouping:
        remedy += f". {_FUNNEL}"
    return remedy if tolerance.source is None else lacking + remedy


def _repaired(
    ledger: Ledger,
    candidate: Candidate,
    method: Method,
    tolerance: Tolerance,
    retained: TableParts,
    erased: Recognised,
) -> Candidate:
    """After the method's own repair, and after a polish if that is not enough."""
    assert candidate.snapshot is not None
    snapshot, old, polish = candidate.snapshot, ledger.preprocessor, method.polish
    raw = require_retained(ledger, retained, erased)[1]
    if snapshot.preprocessor.n_columns != old.n_columns:
        columns = old.columns_for(snapshot.preprocessor.schema)
        raw = each_part(lambda rows: rows._replace(x=rows.x[:, columns]), raw)
    own = [] if method.repair is None or method.repair.name == polish.name else [method.repair]
    if tolerance.asked is not None and math.isfinite(tolerance.asked):
        polish = replace(polish, tolerance=tolerance.asked)
    for repair in (*own, polish):
        repaired, info = snapshot.repaired(repair, raw)
        new = repaired if info.status == Status.OK else None
        account = info.account or Account(repair.name)
        hidden = [_PARTLY_MASKED] * snapshot.polish_hides(len(erased.positions))
        notes = [note for note in candidate.account.notes if note not in hidden]
        account = replace(account, notes=[*notes, *account.notes])
        candidate = Candidate(new, account, info.remainder).masked(len(erased.positions))
        if not (candidate.snapshot and candidate.shortfall(tolerance)):
            break
        snapshot = candidate.snapshot
    return candidate


def _accepted(ledger: Ledger, candidate: Candidate, erased: Recognised | None) -> Transaction:
    snapshot, account = candidate.snapshot, candidate.account
    # A gradient that was left over would be the erased rows' own.
    assert snapshot is not None and snapshot.state.gradient is None
    diagnostics = dict(account.diagnostics)
    if proof := snapshot.state.proof:
        diagnostics["distance_bound"] = proof.distance
    notes, facts = [*account.notes, *snapshot.advice], {"diagnostics": diagnostics}
    return Transaction(replace(ledger, snapshot=snapshot), account.method, notes, facts, erased)
