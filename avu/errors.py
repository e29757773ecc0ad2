"""The exceptions that avu raises on purpose. Each message is one line and names the cause.

A message is written with the command line's flags. It reads with Python's arguments in their place,
and the command line prints it as it was written.
"""

import re
from collections.abc import Iterable

_OF_READING = ("decimal", "encoding", "sheet")
_FLAG = re.compile(
    r"(?<![\w'-])--(target|id|features|categorical|observed|retained|neighbours|source|force"
    r"|positive|ids|formula|record"
    r"|allow-changes|decimal|encoding|sheet|(?:missing|model|unknown)(?: [\w.:]*\w)?)(?![\w'-])"
)


class _InPython:
    args: tuple[object, ...]

    def __str__(self) -> str:
        def argument(flag: re.Match[str]) -> str:
            name, _, value = flag[1].replace("-", "_").partition(" ")
            if name in _OF_READING:
                return f"avu.read_table(..., {name}=...)"
            special = {
                "force": "overwrite=True",
                "allow_changes": "allow_changes=True",
                "record": "record=True",
            }
            return special.get(name, f"{name}={value!r}" if value else f"{name}=...")

        return _FLAG.sub(argument, as_written(self))


def as_written(problem: object) -> str:
    return str(problem.args[0]) if isinstance(problem, _InPython) and problem.args else str(problem)


class AvuError(_InPython, Exception):
    """Base class of every error that avu raises on purpose."""


class InputError(AvuError, ValueError):
    """A table, request, setting or stored file cannot be used. Nothing was changed."""


class RowsError(InputError):
    """A request has rows that the model does not hold. Each list has IDs, or else places."""

    def __init__(self, message: str, unknown: Iterable[str] = (), edited: Iterable[str] = ()):
        super().__init__(message)
        self.unknown, self.edited = list(unknown), list(edited)


class ConvergenceError(AvuError):
    """A fit, an update or a training run did not reach a usable result."""


class ToleranceError(AvuError):
    """A request could not be served within its tolerance. Nothing was changed."""


class VerificationError(AvuError):
    """A log of receipts does not match its hashes or its model."""


class AvuWarning(_InPython, UserWarning):
    """The work was done, but there is something that the user should know."""
