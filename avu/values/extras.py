"""Dependencies that few users need."""

import importlib.util

from avu.errors import InputError


def require_extra(extra: str, module: str, purpose: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise InputError(f"{purpose} needs the {extra} extra; {install_hint(extra)}")


def install_hint(extra: str) -> str:
    return f'in a clone of avu, run: pip install ".[{extra}]"'
