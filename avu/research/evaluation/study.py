"""One table, its fit, and requests against it with their retrained references."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from avu import functional as F
from avu.certificates.certificate import Retraining
from avu.core.archive import read_archive, write_archive
from avu.core.arrays import Positions, Status, require_ok
from avu.core.devices import over_devices
from avu.core.errors import InputError
from avu.core.gaussian import Gaussian
from avu.core.rows import Rows, Scaling, padded_size
from avu.learners.learner import Fit
from avu.learners.variational import GaussianLearner
from avu.models.coding import refit_prior, scaling_of
from avu.models.family import Family
from avu.research.config import Config
from avu.research.evaluation.datasets import Dataset
from avu.research.training.tasks import Candidates, Split, draw_chain, influence
from avu.statistics.state import MAX_CUBIC_PARAMETERS, State, Statistic, rung_height
from avu.unlearners.unlearner import Request, Unlearner
from avu.version import __version__

_KIND, _VERSION = "reference", 1  # of a cached refit's archive


@dataclass(frozen=True)
class ReferenceCache:
    """Refits, kept on disk under a hash of their inputs. With no folder none is kept."""

    folder: Path | None

    def refits(
        self,
        model: Family,
        learner: GaussianLearner,
        problems: list[tuple[Gaussian, Rows]],
        start: Gaussian,
    ) -> list[Fit]:
        """Fits the references that are not on disk yet, in parallel over the devices.

        Args:
            model, learner: Those of the original fit.
            problems: For each request, the prior and the retained rows.
            start: Where each fit starts.

        Returns:
            A fit for each problem.
        """
        paths = [self._path(model, learner, *problem) for problem in problems]
        known = list(map(_read, paths))
        missing = (problem for problem, fit in zip(problems, known, strict=True) if not fit)
        fresh = over_devices(GaussianLearner.fit, ((learner, model, *p, start) for p in missing))
        return [
            fit or _written(path, jax.device_get(next(fresh)))
            for path, fit in zip(paths, known, strict=True)
        ]

    def _path(
        self, model: Family, learner: GaussianLearner, prior: Gaussian, retained: Rows
    ) -> Path | None:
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


class Case(NamedTuple):
    """A request, in one or more parts, and the refit that it should match."""

    kind: str
    erased: Positions
    requests: list[Request]
    retraining: Retraining


@dataclass(frozen=True)
class Study:
    """A fitted table, on which every method is given the same requests.

    Attributes:
        statistic: What the run keeps of the rows.
        rows, test: The training and test rows, after `scaling`.
        full: The fit to all the training rows.
        state: T(D) of that fit, with as much as any of the methods needs.
        candidates: The rows that requests choose from.
        restandardize: Whether a refit standardises the retained rows afresh.
        request_size: How many rows each request erases.
    """

    dataset: Dataset
    statistic: Statistic
    rows: Rows
    test: Rows
    scaling: Scaling
    full: Retraining
    state: State
    candidates: Candidates
    cache: ReferenceCache
    restandardize: bool
    request_size: int

    @property
    def rung(self) -> str:
        """The name of the run's statistic."""
        return self.statistic.rung

    def rung_for(self, method: Unlearner) -> str:
        """Returns the run's rung of T(D), or the least that the method needs if that is more."""
        return max(self.rung, method.needs, key=rung_height)

    def request(self, rows: Rows) -> Request:
        """Makes a request for these rows, padded so that it reuses compiled code."""
        count = max(len(rows.y), self.request_size)
        size = 128 if 8 < count <= 128 else padded_size(count)
        return Request(rows.padded(size), self.full.prior)

    def cases(
        self, rng: np.random.Generator, kinds: Sequence[str], size: int, links: int = 1
    ) -> list[Case]:
        """Draws requests, and refits without each one's rows.

        Args:
            rng: Chooses the rows.
            kinds: The kind of each request.
            size: How many rows each erases.
            links: How many parts each arrives in.

        Returns:
            A case for each of `kinds`.
        """
        model, learner, prior, rows, fit = self.full
        drawn, problems = [], []
        for kind in kinds:
            (erased,) = draw_chain(rng, self.candidates, [kind], [size])
            retained, requests = rows, []
            for part in np.array_split(rng.permutation(erased), min(links, size)):
                retained = retained.without(part)
                later = refit_prior(model, prior, retained) if self.restandardize else prior
                requests.append(self.request(self.rows.take(part))._replace(prior=later))
            drawn.append((kind, erased, requests))
            problems.append((later, retained))
        refits = self.cache.refits(model, learner, problems, fit.posterior)
        return [
            Case(*request, Retraining(model, learner, *problem, refit))
            for request, problem, refit in zip(drawn, problems, refits, strict=True)
        ]


def prepare_study(
    dataset: Dataset, learner: GaussianLearner, statistic: Statistic, config: Config
) -> Study:
    """Splits off the test rows, standardises the table and fits it.

    Args:
        dataset: The table and its model.
        learner: How to fit it.
        statistic: What the run keeps of the rows.
        config: Its `data` and `requests` sections give the split, the prior and the requests' size.

    Raises:
        ConvergenceError: If the fit fails.
    """
    data, requests, model = config.data, config.requests, dataset.model
    scales, restandardize = data.standardize and model.built_in, requests.restandardize
    if restandardize and not scales:
        raise InputError("requests.restandardize needs data.standardize, and a built-in model")
    order = Split.EVALUATION.rng(requests.seed, 0).permutation(len(dataset.rows.y))
    n_test = int(data.test_fraction * len(order))
    test, rows = (dataset.rows.take(np.sort(part)) for part in np.split(order, [n_test]))
    size = max(1, round(requests.fraction * len(rows.y)))
    if size >= len(rows.y):
        raise InputError(f"a request for {size} of {len(rows.y)} rows leaves none to fit")
    scaling = scaling_of(model, rows) if scales else Scaling.identity(rows.x.shape[1])
    rows, test = scaling.apply(rows), scaling.apply(test)
    prior, padded = model.prior(rows.x.shape[1], data.prior_scale).dense(), rows.padded()
    top = "cubic" if statistic.rung == "cubic" or config.method.get("cubic") else "gaussian"
    if top == "cubic" and prior.mean.size > MAX_CUBIC_PARAMETERS:
        raise InputError(
            f"{prior.mean.size} parameters is past the cubic statistic's limit of "
            f"{MAX_CUBIC_PARAMETERS}; use statistic=gaussian method=[none,influence,newton]"
        )
    stored = replace(statistic, rung=top)
    state, fit = F.learn(model, padded, prior=prior, learner=learner, statistic=stored)
    require_ok(fit.status, f"the fit to {dataset.name}")
    # Hosts whose caches differed would fall out of step.
    cache_dir = model.packaged and jax.process_count() == 1 and config.evaluation.cache_dir
    cache = ReferenceCache(Path(cache_dir) if cache_dir else None)
    full = Retraining(model, learner, prior, padded, fit)
    candidates = Candidates(model, rows, np.asarray(influence(model, fit.posterior, rows)))
    return Study(
        dataset, statistic, rows, test, scaling, full, state, candidates, cache, restandardize, size
    )
