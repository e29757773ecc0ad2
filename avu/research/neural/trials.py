"""Ensembles of trained networks, and the requests that are made of them."""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import Integer

from avu import functional as F
from avu.core.arrays import Array, Code, Positions, Vectors
from avu.core.compilation import compiled
from avu.core.errors import ConvergenceError
from avu.core.gaussian import IndependentNormal
from avu.core.rows import Rows
from avu.learners.sgd import Sgd
from avu.models.neural import NeuralClassifier
from avu.statistics.class_moments import ClassMoments, class_moments
from avu.statistics.state import State, Statistic
from avu.unlearners.scrubs.scrub import Scrub, ScrubRepair
from avu.unlearners.unlearner import Info, Request

Seeds: TypeAlias = Integer[Array, " member"]
ScrubMethod: TypeAlias = Scrub | ScrubRepair


class Trial(NamedTuple):
    """One request, against an ensemble of networks that were trained on one table.

    Attributes:
        rows, retained, erased: The table, the same with the request masked, and the request's rows.
        seeds: One for each member of the ensemble.
        states: The members' states, stacked along a first axis.
        moments: The states' `summary`. It is large and the same for all, so it is kept only here.
    """

    rows: Rows
    retained: Rows
    erased: Rows
    seeds: Seeds
    states: State
    moments: ClassMoments

    def request_for(self, member: State) -> tuple[State, Request]:
        """Gives one of the states in full, and the request with the prior that keeps its decay."""
        precision = member.prior.precisions * self.retained.n_rows / member.n_rows
        prior = member.prior._replace(precisions=precision)
        return member.replace(summary=self.moments), Request(self.erased, prior)

    @compiled(1)
    def serve(self, model: NeuralClassifier, method: ScrubMethod) -> Info:
        """Serves the request on each member. The `posterior` and the `cost` are stacked."""

        def of(member: State) -> Info:
            state, request = self.request_for(member)
            if isinstance(method, ScrubRepair):
                repair = method.replace(request=request)
                return F.repair(model, state, self.retained, method=repair)[1]
            return F.unlearn(model, state, request, unlearner=method.replace(seed=self.seeds[0]))[1]

        return jax.lax.map(of, self.states)


@dataclass(frozen=True)
class TrialSetup:
    """How networks are trained, and how large a request is.

    Attributes:
        model, learner: The network, and its training.
        decay: The weight decay, towards the initial weights.
        fraction: The share of the rows that a request erases, unless it is for a class.
    """

    model: NeuralClassifier
    learner: Sgd
    decay: float
    fraction: float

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

    def trial(self, rows: Rows, index: Positions, seeds: Seeds) -> Trial:
        """Trains a network on the rows from each seed, for a request to erase those at `index`."""
        # One padded size serves most requests, so that they share compiled code.
        step = max(32, int(1.5 * len(rows.y) * max(self.fraction, 1 / self.model.n_labels)))
        slots = np.resize(index, -(-len(index) // step) * step)
        erased = rows.take(slots).without(slice(len(index), None))
        states = self._states(rows, self.ensemble(rows, seeds), seeds)
        moments = class_moments(rows, self.model.n_labels, self.learner.kronecker)
        return Trial(rows, rows.without(index), erased, seeds, states, moments)

    def ensemble(self, rows: Rows, seeds: Seeds) -> Vectors:
        """Gives the trained weights from each seed, or raises a `ConvergenceError`."""
        weights = np.asarray(self._trained(rows, seeds))
        if not np.isfinite(weights).all():
            raise ConvergenceError(
                "SGD diverged; scale the inputs, or lower recipe.sgd.learning_rate"
            )
        return weights

    def _prior(self, rows: Rows, seed: Code) -> IndependentNormal:
        return IndependentNormal(self.model.initial(seed), self.decay * rows.n_rows)

    @compiled(0)
    def _trained(self, rows: Rows, seeds: Seeds) -> Vectors:
        priors = jax.vmap(self._prior, (None, 0))(rows, seeds)
        return jax.vmap(self.learner.train, (None, 0, None, 0))(self.model, priors, rows, seeds)

    @compiled(0)
    def _states(self, rows: Rows, ensemble: Vectors, seeds: Seeds) -> State:
        def of(member: Any) -> State:
            prior = self._prior(rows, member[1])
            state, _ = self.learner.summarize(self.model, prior, member[0], rows, Statistic())
            return state.replace(summary=None)

        return jax.lax.map(of, (ensemble, seeds))


def new_seeds(rng: np.random.Generator, count: int) -> Seeds:
    """Draws so many seeds."""
    return rng.integers(2**31, size=count)
