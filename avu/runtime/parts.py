"""Building the part that a config names by `_target_`. Only a trusted config may come here."""

import functools
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from avu.errors import AvuError, InputError
from avu.runtime.user_code import load_code, names_code

# Saved configs name these classes in the modules where they then were. Add any class that moves.
_HOMES = {
    "learners.variational": ("Conjugate", "Laplace"),
    "models.glm": ("Logistic", "Poisson"),
    "models.linear": ("GaussianMean",),
    "unlearners.per_request": ("Importance", "PerRequestEubo", "ReverseKl"),
    "unlearners.unlearner": ("Cubic", "Influence", "Newton", "Unchanged"),
}


def resolve(target: str) -> Callable[..., Any]:
    """`target` is a dotted name, or file.py:name."""
    if names_code(target):
        return load_code(target)
    name = target.rpartition(".")[2]
    for home, names in _HOMES.items():
        if target.startswith("avu.") and name in names:
            target = f"avu.{home}.{name}"
    try:
        found = pkgutil.resolve_name(target)
    except (AttributeError, ImportError, ValueError) as error:
        raise InputError(
            f"cannot find {target!r} ({error}); write a _target_ as package.Class or file.py:Class"
        ) from error
    if not callable(found):
        raise InputError(f"{target!r} is not a class or a function")
    return found


def arguments_of(target: str) -> Mapping[str, inspect.Parameter]:
    found: Any = resolve(target)
    # Flax's metaclass would hide a module's own signature.
    return inspect.signature(found.__init__ if inspect.isclass(found) else found).parameters


def build(node: Mapping[str, Any], **offered: Any) -> Any:
    """Call the `_target_` with the node's other keys, and with the `offered` ones that it names."""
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
