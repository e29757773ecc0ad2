"""Retrained models, built when missing and kept on disk."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

from avu.errors import InputError
from avu.learners.base import Fit, Learner
from avu.models.base import Model
from avu.values.archive import read_archive, write_archive
from avu.values.devices import over_devices
from avu.values.gaussian import Gaussian
from avu.values.rows import Rows
from avu.values.status import Status
from avu.version import __version__

_KIND, _VERSION = "reference", 1


@dataclass(frozen=True)
class ReferenceCache:
    """With no folder, every reference is fitted afresh."""

    folder: Path | None

    def refits(
        self,
        model: Model,
        learner: Learner,
        problems: Sequence[tuple[Gaussian, Rows]],
        start: Gaussian,
    ) -> list[Fit]:
        """A fit for each prior and its retained rows. Those not on disk share out the devices."""
        paths = [self._path(model, learner, *problem) for problem in problems]
        known = list(map(_read, paths))
        missing = (problem for problem, fit in zip(problems, known, strict=True) if not fit)
        fresh = over_devices(Learner.fit, ((learner, model, *p, start) for p in missing))
        return [
            fit or _written(path, jax.device_get(next(fresh)))
            for path, fit in zip(paths, known, strict=True)
        ]

    def _path(self, model: Model, learner: Learner, prior: Gaussian, retained: Rows) -> Path | None:
        """The key covers the model, the learner, the prior, the rows and which are masked."""
        if self.folder is None:
            return None
        key = hashlib.sha256(repr((__version__, model, learner, retained.x.shape)).encode())
        for array in (*prior, *retained):
            key.update(np.ascontiguousarray(array, np.float64).tobytes())
        return self.folder / f"{key.hexdigest()}.npz"


def _read(path: Path | None) -> Fit | None:
    with suppress(InputError, KeyError):
        if path:
            _, arrays = read_archive(path, _KIND, _VERSION)
            return Fit(Gaussian(arrays["mean"], arrays["precision"]), Status.OK, 0, arrays["norm"])
    return None


def _written(path: Path | None, fit: Fit) -> Fit:
    if path and fit.status == Status.OK:
        path.parent.mkdir(parents=True, exist_ok=True)
        arrays = {**fit.posterior._asdict(), "norm": fit.squared_gradient_norm}
        write_archive(path, _KIND, _VERSION, {}, arrays)
    return fit
