"""Remove rows from a fitted Bayesian model, without the remaining data.

The names in `__all__` are the public interface. Every submodule is private.
"""

import importlib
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
    from avu.certificates.certificate import Certificate
    from avu.crossval.result import CrossValidation, compare
    from avu.crossval.validate import cross_validate
    from avu.models.custom import Likelihood
    from avu.programs.source import NumPyroModel, from_numpyro
    from avu.stored.fitted_model import FittedModel, fit, load
    from avu.stored.receipts import Receipt
    from avu.stored.results import Certification, Posterior, Preview
    from avu.tables.reading import read_table
    from avu.unlearners.custom import Erasure, UpdateRule
    from avu.unlearners.grid import Grid

# Imported on first use, so that `avu --help` does not wait for JAX.
_HOMES = {
    "Certificate": "certificates.certificate",
    "Certification": "stored.results",
    "CrossValidation": "crossval.result",
    "Erasure": "unlearners.custom",
    "FittedModel": "stored.fitted_model",
    "Grid": "unlearners.grid",
    "Likelihood": "models.custom",
    "NumPyroModel": "programs.source",
    "Posterior": "stored.results",
    "Preview": "stored.results",
    "Receipt": "stored.receipts",
    "UpdateRule": "unlearners.custom",
    "compare": "crossval.result",
    "cross_validate": "crossval.validate",
    "fit": "stored.fitted_model",
    "from_numpyro": "programs.source",
    "load": "stored.fitted_model",
    "read_table": "tables.reading",
}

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
    return getattr(importlib.import_module(f"avu.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
