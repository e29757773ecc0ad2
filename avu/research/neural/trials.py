"""Ensembles of trained networks, and the requests that are made of them."""

import functools
import hashlib
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import Bool, Integer

from avu import functional as F
from avu.core.archive import read_archive, write_archive
from avu.core.arrays import Array, Code, Matrix, Positions, Vector, Vectors
from avu.core.compilation import compiled
from avu.core.errors import ConvergenceError, InputError
from avu.core.gaussian import IndependentNormal
from avu.core.rows import Rows
from avu.learners.sgd import Sgd
from avu.models.neural import NeuralClassifier
from avu.statistics.class_moments import ClassMoments, class_moments
from avu.statistics.state import State, Statistic
from avu.unlearners.scrubs.scrub import Scrub, ScrubRepair
from avu.unlearners.unlearner import Info, Request
from avu.version import __version__

Seeds: TypeAlias = Integer[Array, " member"]
# Which of a request's rows each network was trained on.
Joined: TypeAlias = Bool[np.ndarray, "member row"]
_KIND, _VERSION = "ensemble", 1  # of a cached ensemble's archive


class Member(NamedTuple):
    """One trained network, and all that any method may be given to serve a request on it.

    Attributes:
        state, request: W_l with T(D), and the erased rows with the prior that keeps the decay.
        retained, unseen: As `ScrubInputs` has them.
        seed: The one that it was trained from.
    """

    state: State
    request: Request
    retained: Rows
    unseen: Rows
    seed: Code

    @compiled(1)
    def serve(self, model: NeuralClassifier, method: Scrub) -> Info:
        """Serves the request. Of the new T(D), only what the method reads is computed."""
        method = method.replace(seed=self.seed)
        if method.reads_retained:
            repair = ScrubRepair(method, self.request, self.unseen)
            return F.repair(model, self.state, self.retained, method=repair)[1]
        return F.unlearn(model, self.state, self.request, unlearner=method)[1]


@dataclass(frozen=True, eq=False)
class Trial:
    """One request, against an ensemble of trained networks.

    Attributes:
        setup, rows: How they were trained, and the table.
        index: The rows of the request.
        joined: Which of those each network was trained on, and must erase.
        seeds, weights: Each network's.
        unseen: Rows like the request's that are not in the table, or None if there are none.
    """

    setup: "TrialSetup"
    rows: Rows
    index: Positions
    joined: Joined
    seeds: Seeds
    weights: Vectors
    unseen: Rows | None = None

    @functools.cached_property
    def retained(self) -> Rows:
        """The table, with the request masked."""
        return jax.device_put(self.rows.without(self.index))

    @functools.cached_property
    def _moments(self) -> ClassMoments:
        setup = self.setup
        return class_moments(self.retained, setup.model.n_labels, setup.learner.kronecker)

    def member(self, number: int) -> Member:
        """Computes one network's T(D). Keeping them all would take far more than their weights."""
        setup, own, n = self.setup, self.index[self.joined[number]], len(self.rows.y)
        # One padded size serves most requests, so that they share compiled code.
        step = max(32, int(1.3 * n * max(setup.fraction, 1 / setup.model.n_labels)))

        def padded(rows: Rows, size: int) -> Rows:
            at = np.resize(np.arange(len(rows.y)), size)
            return rows.take(at).without(slice(len(rows.y), None))

        erased = padded(self.rows.take(own), -(-len(own) // step) * step)
        unseen = padded(self.unseen or erased.without(slice(None)), step)
        rows = self.rows.without(self.index[~self.joined[number]])
        given = self.weights[number], self.seeds[number], self._moments
        state, request = setup.summarized(rows, erased, *given)
        return Member(state, request, self.retained, *jax.device_put((unseen, given[1])))


@dataclass(frozen=True)
class TrialSetup:
    """How networks are trained, and how large a request is.

    Attributes:
        model, learner: The network, and its training.
        decay: The weight decay, towards the initial weights.
        fraction: The share of the rows that a request erases, unless it is for a class.
        cache: A folder in which whole ensembles are kept, and a text that identifies the module.
    """

    model: NeuralClassifier
    learner: Sgd
    decay: float
    fraction: float
    cache: tuple[Path, str] | None = field(default=None, compare=False)

    def request(
        self, rng: np.random.Generator, rows: Rows, kind: str, scale: float = 1.0
    ) -> tuple[Rows, Positions]:
        """Draws a request.

        Args:
            rng, rows: The random stream, and the table.
            kind: "uniform", "mislabelled" or "class".
            scale: Multiplies the `fraction`.

        Returns:
            The table to train on, and the rows to erase. For "mislabelled" they have wrong labels.
        """
        if kind == "class":
            return rows, np.flatnonzero(rows.y == rng.choice(np.unique(rows.y)))
        n, y, n_labels = len(rows.y), rows.y.copy(), self.model.n_labels
        count = int(np.clip(round(scale * self.fraction * n), 1, n - 1))
        index = np.sort(rng.choice(n, count, replace=False))
        if kind == "mislabelled":
            y[index] = (y[index] + rng.integers(1, n_labels, count)) % n_labels
        return rows._replace(y=y), index

    def trial(
        self,
        rows: Rows,
        index: Positions,
        seeds: Seeds,
        joined: Joined | None = None,
        unseen: Rows | None = None,
    ) -> Trial:
        """Trains a network from each seed. By default each has all the rows of the request."""
        joined = np.ones((len(seeds), len(index)), bool) if joined is None else joined
        weights = np.tile(rows.weight, (len(seeds), 1))
        weights[:, index] *= joined
        return Trial(self, rows, index, joined, seeds, self.ensemble(rows, seeds, weights), unseen)

    def ensemble(self, rows: Rows, seeds: Seeds, weights: Matrix | None = None) -> Vectors:
        """Trains from each seed under `vmap`, or reads the result from the cache.

        Args:
            rows, seeds: The table, and a seed for each network.
            weights: The rows' weights for each network, if they are not the table's own.

        Raises:
            ConvergenceError: If SGD diverges.
        """
        weights = np.tile(rows.weight, (len(seeds), 1)) if weights is None else weights
        if path := self._path(rows.x, rows.y, weights, seeds) if len(seeds) > 1 else None:
            with suppress(InputError, KeyError):  # it is not there, or is damaged
                return read_archive(path, _KIND, _VERSION)[1]["weights"]
        trained = np.asarray(self._trained(rows, weights, seeds))
        if not np.isfinite(trained).all():
            raise ConvergenceError(
                "SGD diverged; scale the inputs, or lower recipe.sgd.learning_rate"
            )
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_archive(path, _KIND, _VERSION, {}, {"weights": trained})
        return trained

    def _path(self, *arrays: Array) -> Path | None:
        if self.cache is None:
            return None
        settings = __version__, self.cache[1], self.model.n_labels, self.learner, self.decay
        digest = hashlib.sha256(repr((settings, [part.shape for part in arrays])).encode())
        for part in arrays:
            digest.update(np.ascontiguousarray(part).data)
        return self.cache[0] / f"ensemble-{digest.hexdigest()[:32]}.npz"

    def prior(self, rows: Rows, seed: Code) -> IndependentNormal:
        """Gives the decay as a prior, which is centred at the seed's initial weights."""
        return IndependentNormal(self.model.initial(seed), self.decay * rows.n_rows)

    @compiled(0)
    def retrained(self, rows: Rows, seed: Code) -> Vector:
        """Trains one network, which is what a method's time is compared with."""
        return self.learner.train(self.model, self.prior(rows, seed), rows, seed)

    @compiled(0)
    def _trained(self, rows: Rows, weights: Matrix, seeds: Seeds) -> Vectors:
        train = jax.vmap(lambda weight, seed: self.retrained(rows._replace(weight=weight), seed))
        return train(weights, seeds)

    @compiled(0)
    def summarized(
        self, rows: Rows, erased: Rows, weights: Vector, seed: Code, retained: ClassMoments
    ) -> tuple[State, Request]:
        """Gives a network's state and request. The `retained` rows' moments are shared."""
        prior = self.prior(rows, seed)
        state, _ = self.learner.summarize(self.model, prior, weights, rows, Statistic())
        moments = retained + class_moments(erased, self.model.n_labels, self.learner.kronecker)
        after = prior._replace(precisions=self.decay * (rows.n_rows - erased.n_rows))
        return state.replace(summary=moments), Request(erased, after)


def new_seeds(rng: np.random.Generator, count: int) -> Seeds:
    """Draws so many seeds."""
    return rng.integers(2**31, size=count)
