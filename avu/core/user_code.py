"""Code from outside the package: a user's own functions and classes, and optional libraries."""

import copy
import functools
import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from avu.core.errors import AvuError, InputError

_Object = TypeVar("_Object")
# What a `_target_` calls each built-in part. Saved configs hold these names, so a class may move
# and its name must stay. A user's own `_target_` has a dot in it, so the two cannot clash.
BUILT_IN = {
    "logistic": "models.glm:Logistic",
    "probit": "models.glm:Probit",
    "poisson": "models.glm:Poisson",
    "softmax": "models.softmax:Softmax",
    "linear": "models.linear:Linear",
    "linear_known_noise": "models.linear:KnownNoiseLinear",
    "gaussian_mean": "models.linear:GaussianMean",
    "negative_binomial": "models.families:NegativeBinomial",
    "gamma": "models.families:Gamma",
    "student_t": "models.families:StudentT",
    "ordinal": "models.families:Ordinal",
    "variational": "learners.variational:Variational",
    "laplace": "learners.variational:Laplace",
    "conjugate": "learners.variational:Conjugate",
    "structured": "unlearners.networks:structured",
    "deep_sets": "unlearners.networks:DeepSets",
    "pretrained": "unlearners.amortized:pretrained",
    "statistic": "statistics.state:Statistic",
    "eubo": "research.training.objective:Eubo",
    "simulator": "research.training.simulation:Simulator",
    "clipped_sgd": "research.training.loop:clipped_sgd",
    "unchanged": "unlearners.gaussian:Unchanged",
    "influence": "unlearners.gaussian:Influence",
    "newton": "unlearners.gaussian:Newton",
    "cubic": "unlearners.gaussian:Cubic",
    "per_request_eubo": "unlearners.per_request:PerRequestEubo",
    "reverse_kl": "unlearners.per_request:ReverseKl",
    "importance": "unlearners.per_request:Importance",
    "policy": "unlearners.policy:Policy",
}


def names_code(text: object) -> bool:
    """Returns whether a value has the form file.py:name."""
    return isinstance(text, str) and ".py:" in text


def load_code(text: str) -> Callable[..., Any]:
    """Runs a user's file, and returns the function or class that `text` names in it.

    Args:
        text: A name of the form file.py:name. The file must be one that the user trusts.

    Raises:
        InputError: If the file is missing, fails to run, or defines no such thing.
    """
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
    from avu.core.compilation import double_precision  # `avu --help` must not wait for JAX

    spec = importlib.util.spec_from_file_location(f"_avu_model_{abs(hash((path, content)))}", path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # as for a script, so that it can import its neighbours
    try:
        with double_precision():  # so that its constants are the same whoever loads it first
            exec(compile(content, path, "exec"), vars(module))
    except Exception as error:  # the user's own code can raise anything
        raise InputError(f"{path} failed to run: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(str(path.parent))
    return module


@dataclass(frozen=True)
class Static(Generic[_Object]):
    """A copy of a user's object that can be a static argument of a compiled function.

    Compiled code is reused only for the same class with equal settings, however deeply nested. A
    later change to the user's own object cannot reach it.
    """

    value: _Object = field(compare=False)
    key: Hashable

    @classmethod
    def of(cls, value: _Object) -> "Static[_Object]":
        """Copies `value` deeply, and computes a hashable key from everything that it holds."""
        return cls(copy.deepcopy(value), _contents(value, ()))


def _contents(value: Any, within: tuple[int, ...]) -> Any:
    """All that a copy would take along, and what closures and classes hold. A repr omits much."""
    if isinstance(value, str | bytes | int | float | complex | None):
        return type(value), value if isinstance(value, bytes) else repr(value)
    if id(value) in within:
        return within.index(id(value))
    of = functools.partial(_contents, within=(*within, id(value)))
    if type(value) in (list, tuple) or isinstance(value, Iterator):
        return tuple(map(of, value))
    if type(value) is dict:
        return of(list(value.items()))
    if hasattr(value, "shape") and hasattr(value, "tolist") and not isinstance(value, type):
        return value.shape, repr(value.tolist())
    if isinstance(value, type):
        classes = [vars(base) for base in value.__mro__]
        settings = [part for names in classes for name, part in names.items() if name[0] != "_"]
        return value, of([part for part in settings if not hasattr(part, "__get__")])
    if inspect.isfunction(value):
        return value, of(inspect.getclosurevars(value).nonlocals), of(value.__defaults__)
    if not hasattr(value, "__wrapped__"):  # a compiled function holds caches, and no settings
        with suppress(TypeError):
            return type(value), of(value.__reduce_ex__(4))
    return id(value)


def instance_of(kind: type, given: Any) -> Any:
    """Returns `given` as an instance of `kind`, or None if it is something else.

    Args:
        kind: A base class, such as `Likelihood`.
        given: An instance, a subclass that takes no arguments, or the file.py:name of one.

    Raises:
        InputError: If the file cannot be loaded, or the subclass needs arguments.
    """
    found = load_code(given) if names_code(given) else given
    if isinstance(found, type) and issubclass(found, kind):
        try:
            return found()
        except TypeError as error:
            raise InputError(f"{found.__name__} cannot be built: {error}") from error
    return found if isinstance(found, kind) else None


def bundled(name: str) -> Path:
    """Returns a folder that lies beside the package in a clone, and inside it once installed."""
    package = Path(__file__).resolve().parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def require_extra(extra: str, module: str, purpose: str) -> None:
    """Raises an `InputError` that names the `extra` to install, if `module` is missing."""
    if importlib.util.find_spec(module) is None:
        raise InputError(f"{purpose} needs the {extra} extra; {install_hint(extra)}")


def install_hint(extra: str) -> str:
    """Returns the words that tell a user how to install an extra."""
    return f'in a clone of avu, run: pip install ".[{extra}]"'


def resolve(target: str) -> Callable[..., Any]:
    """Finds the class or function that a `_target_` names.

    Args:
        target: A key of `BUILT_IN`, a dotted name, or file.py:name.

    Raises:
        InputError: If there is no such thing, or it cannot be called.
    """
    if names_code(target):
        return load_code(target)
    try:
        found = pkgutil.resolve_name(f"avu.{BUILT_IN[target]}" if target in BUILT_IN else target)
    except (AttributeError, ImportError, ValueError) as error:
        raise InputError(
            f"cannot find {target!r} ({error}); write a _target_ as package.Class or file.py:Class"
        ) from error
    if not callable(found):
        raise InputError(f"{target!r} is not a class or a function")
    return found


def arguments_of(target: str) -> Mapping[str, inspect.Parameter]:
    """Returns the parameters of the constructor or function that a `_target_` names."""
    found: Any = resolve(target)
    # Flax's metaclass would hide a module's own signature.
    return inspect.signature(found.__init__ if inspect.isclass(found) else found).parameters


def build(node: Mapping[str, Any], **offered: Any) -> Any:
    """Builds the part that a section of a config describes.

    This runs code, so the section must come from a trusted config.

    Args:
        node: The section. Its `_target_` is called with its other keys.
        offered: Further arguments. The target gets only those that its signature names and that the
            section does not set.

    Returns:
        Whatever the target returns, or a partial of it if the section sets `_partial_`.

    Raises:
        InputError: If the target cannot be found, or fails when it is called.
    """
    from hydra.errors import InstantiationException
    from hydra.utils import instantiate

    target, resolved = node["_target_"], _resolved(node)
    named = arguments_of(target)
    extra = {key: value for key, value in offered.items() if key in named and key not in node}
    try:
        factory = instantiate({**resolved, "_partial_": True}, _convert_="all")
        return functools.partial(factory, **extra) if node.get("_partial_") else factory(**extra)
    except AvuError:
        raise
    except Exception as error:  # the user's own code can raise anything
        cause = error.__cause__ if isinstance(error, InstantiationException) else None
        raise InputError(f"{target} cannot be built: {cause or error}") from error


def _resolved(node: Any) -> Any:
    if isinstance(node, Mapping):
        return {
            key: resolve(value) if key == "_target_" else _resolved(value)
            for key, value in node.items()
        }
    return list(map(_resolved, node)) if isinstance(node, list) else node
