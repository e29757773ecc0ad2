"""Turning the text of options into the library's arguments."""

from collections.abc import Collection
from typing import Any

import avu


def listed(given: list[str] | None, known: Collection[str] = ()) -> list[str]:
    """A name that holds a comma is kept whole if it is known."""
    return [
        name.strip()
        for text in given or []
        for name in ([text] if text in known else text.split(","))
    ]


def chosen_model(model: str, observed: list[str] | None) -> Any:
    return avu.from_numpyro(model, listed(observed)) if observed else model


def chosen_draws(draws: str | None) -> Any:
    return int(draws) if draws and draws.isdecimal() else draws
