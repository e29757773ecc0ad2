"""Array types, and the statuses that compiled code returns in place of raising."""

import enum
from typing import Any, TypeAlias

from avu.errors import ConvergenceError

Array: TypeAlias = Any


class Status(enum.IntEnum):
    OK = 0
    NOT_CONVERGED = 1
    NOT_FINITE = 2


_REMEDIES = {
    Status.NOT_CONVERGED: "did not converge; standardise the columns, or use a smaller prior scale",
    Status.NOT_FINITE: (
        "gave no finite, positive-definite posterior; look for extreme values, "
        "standardise the columns, or refit on the retained rows"
    ),
}


def require_ok(status: Array, subject: str) -> None:
    """Turn a failed status into an exception that names the remedy."""
    if int(status) != Status.OK:
        raise ConvergenceError(f"{subject} {_REMEDIES[Status(int(status))]}")
