"""A NumPyro function, as the user names it."""

import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from avu.errors import InputError
from avu.values.user_code import load_code


@dataclass(frozen=True)
class NumPyroModel:
    """A NumPyro function with its likelihood sites named. Get one from `from_numpyro`."""

    function: Callable[..., Any]
    observed: tuple[str, ...]
    temperature: float

    name = "numpyro"

    @property
    def label(self) -> str:
        return getattr(self.function, "__name__", "fn")


def from_numpyro(
    fn: Callable[..., Any] | str, observed: str | Sequence[str] = (), *, temperature: float = 1.0
) -> NumPyroModel:
    """A model for `fit` and `cross_validate`. `fn` receives the columns that its arguments name.

    `fn` is a function or "file.py:function". `observed` names the sites that make up each row's
    likelihood; by default it is the site named like the target. A `factor` site gives any loss,
    and `temperature` multiplies the loss. Every other site is part of the prior.
    """
    function = load_code(fn) if isinstance(fn, str) else fn
    try:
        inspect.signature(function)
    except (TypeError, ValueError) as error:
        raise InputError(f"from_numpyro needs a function, not a {type(fn).__name__}") from error
    sites = (
        (observed,)
        if isinstance(observed, str) or not isinstance(observed, Iterable)
        else tuple(observed)
    )
    if not all(isinstance(site, str) for site in sites):
        raise InputError(f"observed must be a site's name or a list of them, not {observed!r}")
    if not (isinstance(temperature, numbers.Real) and 0 < float(temperature) < math.inf):
        raise InputError(f"temperature must be a positive number, not {temperature!r}")
    return NumPyroModel(function, tuple(dict.fromkeys(map(str, sites))), float(temperature))
