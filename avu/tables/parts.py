"""Tables that are too long to hold, and are read a part at a time.

A table in memory is a list of one part, so that one piece of code serves both.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

_Part = TypeVar("_Part")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Reread(Generic[_Part]):
    """Parts that are made afresh each time they are gone through. `whole` makes them as one."""

    produce: Callable[[], Iterator[_Part]]
    whole: Callable[[], _Part]

    def __iter__(self) -> Iterator[_Part]:
        return self.produce()


def each_part(function: Callable[[_Part], _Result], parts: Iterable[_Part]) -> Iterable[_Result]:
    """Now, for parts in memory, and otherwise on every reading."""
    if isinstance(parts, Reread):
        return Reread(lambda: map(function, parts), lambda: function(parts.whole()))
    return list(map(function, parts))


def whole(parts: Iterable[_Part]) -> _Part:
    if isinstance(parts, Reread):
        return parts.whole()
    (part,) = parts
    return part
