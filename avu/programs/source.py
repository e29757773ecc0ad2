"""A NumPyro function, as the user names it."""

import functools
import importlib.util
import inspect
import math
import numbers
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from avu.errors import InputError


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
    function = load_function(fn) if isinstance(fn, str) else fn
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


def names_a_function(text: object) -> bool:
    return isinstance(text, str) and ".py:" in text


def load_function(text: str) -> Callable[..., Any]:
    if not names_a_function(text):
        raise InputError(f"{text!r} does not name a function; write it as file.py:function")
    file, _, name = text.rpartition(":")
    path = Path(file).resolve()
    if not path.is_file():
        raise InputError(f"there is no file {file}")
    function = getattr(_run_file(path, path.read_bytes()), name, None)
    if not callable(function):
        raise InputError(f"{file} defines no function {name!r}")
    return function


@functools.cache
def _run_file(path: Path, content: bytes) -> Any:
    """Once for each content, so that its functions keep their compiled code."""
    spec = importlib.util.spec_from_file_location(f"_avu_model_{abs(hash((path, content)))}", path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # as for a script, so that it can import its neighbours
    try:
        exec(compile(content, path, "exec"), vars(module))
    except Exception as error:  # the user's own code can raise anything
        raise InputError(f"{path} failed to run: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(str(path.parent))
    return module
