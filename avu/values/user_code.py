"""A function or a class in a user's own file, named as file.py:name."""

import copy
import functools
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from avu.errors import InputError


def names_code(text: object) -> bool:
    return isinstance(text, str) and ".py:" in text


def load_code(text: str) -> Callable[..., Any]:
    if not names_code(text):
        raise InputError(f"{text!r} does not name code; write it as file.py:name")
    file, _, name = text.rpartition(":")
    path = Path(file).resolve()
    if not path.is_file():
        raise InputError(f"there is no file {file}")
    function = getattr(_run_file(path, path.read_bytes()), name, None)
    if not callable(function):
        raise InputError(f"{file} defines no function or class {name!r}")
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


class Extension:
    """Compiled code is reused between two objects only if their classes and attributes agree."""

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._settings() == other._settings()

    def __hash__(self) -> int:
        return hash((type(self), self._settings()))

    def _settings(self) -> bytes:
        # An array's repr would leave out digits and entries.
        return repr(
            {
                name: getattr(value, "tolist", lambda v=value: v)()
                for name, value in vars(self).items()
            }
        ).encode()


def instance_of(kind: type, given: Any) -> Any:
    """`given` as an instance, if it is one, or a subclass, or names a subclass. Else None."""
    found = load_code(given) if names_code(given) else given
    if isinstance(found, type) and issubclass(found, kind):
        try:
            return found()
        except TypeError as error:
            raise InputError(f"{found.__name__} cannot be built: {error}") from error
    # A copy, since compiled code would miss a later change to the user's own object.
    return copy.deepcopy(found) if isinstance(found, kind) else None
