"""The exceptions that avu raises on purpose. Each message is one line and names the cause.

A message is written with the command line's flags. It reads with Python's arguments in their place,
and the command line prints it as it was written. Only avu's own words are ever reworded, and never
a path, a name or a value that the message quotes.
"""

import functools
import itertools
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import CodeType
from typing import Any

_OF_READING = ("decimal", "encoding", "sheet")
_SWITCHES = {"force": "overwrite", "allow-changes": "allow_changes", "record": "record"}
# A flag, and the value of one that is given with its value. A command in backticks has none.
_FLAG = re.compile(
    r"(?<!\S)--(?:(missing|model|unknown) ([\w.:]*\w)|([a-z][a-z-]*))(?![\w`-])", re.ASCII
)


class _InPython:
    args: tuple[object, ...]

    def __str__(self) -> str:
        return reworded(self, _as_argument)


def _as_argument(flag: str, value: str | None) -> str:
    if flag in _OF_READING:
        return f"avu.read_table(..., {flag}=...)"
    if flag in _SWITCHES:
        return f"{_SWITCHES[flag]}=True"
    return f"{flag.replace('-', '_')}={repr(value) if value else '...'}"


def reworded(problem: object, spell: Callable[[str, str | None], str | None]) -> str:
    """Returns a message with its command-line flags replaced by the words of another interface.

    A flag is replaced only if the whole phrase around it is a string in avu's source. So code that
    raises need not mark which parts of its message come from the user.

    Args:
        problem: An exception or a warning.
        spell: Takes a flag's name and any value, and returns the words for them, or None to keep
            the flag.
    """
    text = as_written(problem)
    if not _FLAG.search(text):
        return text
    modules = [name for name in list(sys.modules) if name.startswith("avu.")]
    own = {
        found.start() + flag.start(): flag
        for module in modules
        for phrase in _phrases(module)
        for found in re.finditer(re.escape(phrase), text)
        for flag in _FLAG.finditer(phrase)
    }
    for start, flag in sorted(own.items(), reverse=True):
        words = spell(flag[1] or flag[3], flag[2]) or flag[0]
        text = text[:start] + words + text[start + len(flag[0]) :]
    return text


@functools.cache
def _phrases(module: str) -> list[str]:
    """The module's string literals that have a flag among other words."""

    def strings(constant: object) -> Iterator[str]:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, CodeType | tuple):
            for part in constant.co_consts if isinstance(constant, CodeType) else constant:
                yield from strings(part)

    loader: Any = getattr(sys.modules[module], "__loader__", None)
    code = None
    with suppress(AttributeError, ImportError, OSError, SyntaxError):  # its file has gone
        if "--" in (loader.get_source(module) or "--"):  # compiling every module would be slow
            code = loader.get_code(module)
    return [text for text in strings(code) if _FLAG.search(text) and _FLAG.sub("", text).strip()]


def as_written(problem: object) -> str:
    """Returns the message of an exception or a warning, with its command-line flags intact."""
    return str(problem.args[0]) if isinstance(problem, _InPython) and problem.args else str(problem)


class AvuError(_InPython, Exception):
    """Base class of every error that avu raises on purpose."""


class InputError(AvuError, ValueError):
    """A table, request, setting or stored file cannot be used. Nothing was changed."""


class RowsError(InputError):
    """A request has rows that the model does not hold.

    Attributes:
        unknown: The rows that the model does not know, by their IDs or else by their places.
        edited: The IDs that it knows, but whose rows do not match the ones that were fitted.
    """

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


def warn(message: str) -> None:
    """Issues an `AvuWarning`, and attributes it to the line of the user's code that called avu."""
    stack = traceback.walk_stack(sys._getframe())
    modules = (frame.f_globals.get("__name__", "") for frame, _ in stack)
    own = itertools.takewhile(lambda name: name.split(".")[0] in ("avu", "contextlib"), modules)
    warnings.warn(message, AvuWarning, stacklevel=len(list(own)) + 1)
