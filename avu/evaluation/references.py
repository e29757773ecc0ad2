"""Retrained models, built when missing and kept on disk."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

from avu.errors import InputError
from avu.learners.base import Fit, Learner
from avu.models.base import Model
from avu.values.archive import read_archive, write_archive
from avu.values.gaussian import Gaussian
from avu.values.rows import Rows
from avu.values.status import Status
from avu.version import __version__

_KIND, _VERSION = "reference", 1


@dataclass(frozen=True)
class ReferenceCache:
    """With no folder, every reference is fitted afresh."""

    folder: Path | None

    def refit(
        self, model: Model, learner: Learner, prior: Gaussian, retained: Rows, start: Gaussian
    ) -> Fit:
        """The key covers the model, the learner, the prior, the rows and which are masked."""
        if self.folder is None:
            return jax.device_get(learner.fit(model, prior, retained, start))
        key = hashlib.sha256(repr((__version__, model, learner, retained.x.shape)).encode())
        for array in (*prior, *retained):
            key.update(np.ascontiguousarray(array, np.float64).tobytes())
        path = self.folder / f"{key.hexdigest()}.npz"
        try:
            _, arrays = read_archive(path, _KIND, _VERSION)
            return Fit(Gaussian(arrays["mean"], arrays["precision"]), Status.OK, 0, arrays["norm"])
        except (InputError, KeyError):
            fit = jax.device_get(learner.fit(model, prior, retained, start))
        if fit.status == Status.OK:
            self.folder.mkdir(parents=True, exist_ok=True)
            write_archive(
                path,
                _KIND,
                _VERSION,
                {},
                {**fit.posterior._asdict(), "norm": fit.squared_gradient_norm},
            )
        return fit
