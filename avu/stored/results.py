"""What a fitted model hands back."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from avu.certificates.certificate import Certificate
from avu.errors import InputError


@dataclass(frozen=True, eq=False)
class Posterior:
    """The parameters' mean and covariance: in the raw columns' units, or unconstrained."""

    names: list[str]
    mean: NDArray[np.float64]
    covariance: NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Preview:
    """The posterior without each row in turn. The arrays' first axis is the row.

    `influence` is KL(the posterior now || that one). Where the method failed it is infinite, and
    the mean and covariance are NaN.
    """

    names: list[str]
    mean: NDArray[np.float64]
    covariance: NDArray[np.float64]
    influence: NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Certification:
    """`kl` is the exact KL(the model || the same fit on the retained rows), in nats.

    For a model that holds draws it is an estimate, from their mean and covariance.
    """

    kl: float
    certificates: tuple[Certificate, ...]
    _page: dict[str, Any]

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write the report as one self-contained page."""
        from avu.reports.page import render_page

        page = render_page({**self._page, "certificates": list(map(asdict, self.certificates))})
        try:
            Path(path).write_text(page, encoding="utf-8")
        except OSError as error:
            raise InputError(f"cannot write {path} ({error.strerror})") from error
