"""A digest of the user's code that a run trains with, so that an edit stops it from resuming."""

import ast
import hashlib
import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from avu.core.user_code import BUILT_IN, names_code, resolve
from avu.research.config import PLUG_INS, Config

_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)


def code_digest(config: Config) -> str:
    """Hashes the source of the likelihood, the NumPyro function and every other part of one's own.

    It covers the file's constants, the definitions that the part uses, and the files beside it
    that it imports. Comments, layout and unused definitions do not count.
    """
    settings, digest = config.model_dump(), hashlib.sha256()
    for group in ("model", "learner", "recipe", *PLUG_INS):
        for path, name in _named_in(settings[group]):
            digest.update("\n".join(_source(path, name, set())).encode())
    return digest.hexdigest()


def _named_in(node: Any, key: str = "") -> Iterator[tuple[Path, str]]:
    """The file and name of each piece of code in these settings, but for avu's and Optax's."""
    if isinstance(node, Mapping):
        for inner in sorted(node):
            yield from _named_in(node[inner], inner)
    elif isinstance(node, list):
        for part in node:
            yield from _named_in(part)
    elif names_code(node):
        file, _, name = node.rpartition(":")
        yield Path(file), name
    elif key == "_target_" and not (node in BUILT_IN or node.startswith(("avu.", "optax."))):
        with suppress(AttributeError, OSError, TypeError):  # it has no source
            found = inspect.unwrap(resolve(node))
            yield Path(inspect.getfile(found)), found.__qualname__.split(".")[0]


def _source(path: Path, name: str | None, seen: set[Path]) -> Iterator[str]:
    """A file's statements, but for definitions that `name` cannot reach. None reaches them all."""
    if path in seen or path.suffix != ".py" or not path.is_file():
        return
    seen.add(path)
    body = ast.parse(path.read_bytes()).body
    unused = [node for node in body if name and isinstance(node, _DEFINITIONS)]
    while True:
        used = [part for node in body if node not in unused for part in ast.walk(node)]
        names = {name, *(part.id for part in used if isinstance(part, ast.Name))}
        if not any(node.name in names for node in unused):
            break
        unused = [node for node in unused if node.name not in names]
    yield from (ast.unparse(node) for node in body if node not in unused)
    for node in used:
        modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for module in [node.module or ""] if isinstance(node, ast.ImportFrom) else modules:
            yield from _source(path.parent / f"{module.replace('.', '/')}.py", None, seen)
