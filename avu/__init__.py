"""Remove rows from a fitted Bayesian model, without the remaining data.

The names in `__init__.pyi` are the public interface. Every other submodule is private.
"""

import importlib.util
import os
from typing import Any

import lazy_loader

# Each name is imported on first use, so that `avu --help` does not wait for JAX.
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
# Importing JAX sets these, and the caller's child processes would inherit them.
_SET_BY_JAX = ("TF_CPP_MIN_LOG_LEVEL", "TPU_SKIP_MDS_QUERY")


def __getattr__(name: str) -> Any:
    unset = [variable for variable in _SET_BY_JAX if variable not in os.environ]
    found = _load(name)
    for variable in filter(os.getenv, unset):
        # A TPU's runtime starts later, and still needs them.
        if not (importlib.util.find_spec("libtpu") or os.getenv("TPU_LIBRARY_PATH")):
            os.environ.pop(variable, None)
    return found
