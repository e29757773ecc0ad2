"""Remove rows from a fitted Bayesian model, without the remaining data.

The names in `__all__` and `avu.functional` are the public interface. Other submodules are private.
"""

import importlib.util
import os
from typing import TYPE_CHECKING, Any

from avu.errors import (
    AvuError,
    AvuWarning,
    ConvergenceError,
    InputError,
    ToleranceError,
    VerificationError,
)
from avu.version import __version__

if TYPE_CHECKING:
    from avu import functional as functional
    from avu.certificates.certificate import Certificate
    from avu.crossval.result import CrossValidation, compare
    from avu.crossval.validate import cross_validate
    from avu.fitted.ledger import Receipt
    from avu.fitted.model import FittedModel, fit, load
    from avu.fitted.readout import Certification, Posterior, Preview
    from avu.models.catalogue import Likelihood, NumPyroModel, from_numpyro
    from avu.tables.reading import read_table
    from avu.unlearners.erasure import Erasure, UpdateRule
    from avu.unlearners.grid import Grid

# Imported on first use, so that `avu --help` does not wait for JAX.
_MODULES = {
    "certificates.certificate": ["Certificate"],
    "crossval.result": ["CrossValidation", "compare"],
    "crossval.validate": ["cross_validate"],
    "fitted.ledger": ["Receipt"],
    "fitted.model": ["FittedModel", "fit", "load"],
    "fitted.readout": ["Certification", "Posterior", "Preview"],
    "functional": ["functional"],
    "models.catalogue": ["Likelihood", "NumPyroModel", "from_numpyro"],
    "tables.reading": ["read_table"],
    "unlearners.erasure": ["Erasure", "UpdateRule"],
    "unlearners.grid": ["Grid"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
# Importing JAX sets these, and the caller's child processes would inherit them.
_SET_BY_JAX = ("TF_CPP_MIN_LOG_LEVEL", "TPU_SKIP_MDS_QUERY")

__all__ = [
    "AvuError",
    "AvuWarning",
    "Certificate",
    "Certification",
    "ConvergenceError",
    "CrossValidation",
    "Erasure",
    "FittedModel",
    "Grid",
    "InputError",
    "Likelihood",
    "NumPyroModel",
    "Posterior",
    "Preview",
    "Receipt",
    "ToleranceError",
    "UpdateRule",
    "VerificationError",
    "__version__",
    "compare",
    "cross_validate",
    "fit",
    "from_numpyro",
    "load",
    "read_table",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'avu' has no attribute {name!r}")
    unset = [variable for variable in _SET_BY_JAX if variable not in os.environ]
    home = importlib.import_module(f"avu.{_HOMES[name]}")
    for variable in filter(os.getenv, unset):
        # A TPU's runtime starts later, and still needs them.
        if not (importlib.util.find_spec("libtpu") or os.getenv("TPU_LIBRARY_PATH")):
            os.environ.pop(variable, None)
    return home if name == "functional" else getattr(home, name)


def __dir__() -> list[str]:
    return [*__all__, "functional"]
