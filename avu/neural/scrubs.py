"""Ways to take rows out of one trained network. Only fine-tuning is given the retained rows."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from avu.neural.classifier import Classifier
from avu.neural.curvature import Spectrum, Sums, mean_curvature, sums_of
from avu.neural.sgd import Sgd
from avu.values.compilation import compiled
from avu.values.precision import Array
from avu.values.rows import Rows

Settings = Mapping[str, Array]


class Knowledge(NamedTuple):
    """W_l, the seed's start W_0, T(D), and what follows from those and the erased rows."""

    weights: Array
    origin: Array
    stored: Sums
    erased: Sums
    curvature: Spectrum

    @property
    def retained(self) -> Sums:
        return self.stored.less(self.erased)

    def retained_gradient(self, decay: float) -> Array:
        return self.retained.gradient / self.retained.n_rows + decay * (self.weights - self.origin)


class Scrubbed(NamedTuple):
    """A Gaussian over the weights. `noise` holds its standard deviations, which may be zero."""

    mean: Array
    noise: Spectrum

    @classmethod
    def exactly(cls, weights: Array) -> "Scrubbed":
        return cls(weights, Spectrum(jnp.zeros_like(weights), []))

    def deviation(self, model: Classifier, key: Array) -> Array:
        normal = jax.random.normal(key, self.mean.shape, self.mean.dtype)
        return self.noise.out_of(model, self.noise.values * normal)


@compiled(0, 1)
def stored_sums(model: Classifier, statistic: str, ensemble: Array, rows: Rows) -> Sums:
    return jax.lax.map(lambda weights: sums_of(model, weights, rows, statistic), ensemble)


@compiled(0)
def knowledge_of(
    model: Classifier, ensemble: Array, origins: Array, stored: Sums, erased: Rows
) -> Knowledge:
    def of(member: tuple[Array, Array, Sums]) -> Knowledge:
        weights, _, whole = member
        part = sums_of(model, weights, erased, "kronecker" if whole.factors else "diagonal")
        return Knowledge(*member, part, mean_curvature(model, whole.less(part)))

    return jax.lax.map(of, (ensemble, origins, stored))


@dataclass(frozen=True)
class Scrub(abc.ABC):
    name: ClassVar[str]
    reads: ClassVar[str] = "W_l, T(D), D_e"
    reads_retained: ClassVar[bool] = False

    @abc.abstractmethod
    def scrub(self, learner: Sgd, known: Knowledge, rows: Rows, settings: Settings) -> Scrubbed:
        """`rows` are the erased ones, or the retained ones if `reads_retained`."""

    @compiled(1)
    def each_member(
        self, learner: Sgd, known: Knowledge, rows: Rows, settings: Settings
    ) -> Scrubbed:
        return jax.lax.map(lambda member: self.scrub(learner, member, rows, settings), known)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NoScrub(Scrub):
    name, reads = "none", "W_l"

    def scrub(self, learner: Sgd, known: Knowledge, rows: Rows, settings: Settings) -> Scrubbed:
        return Scrubbed.exactly(known.weights)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FisherScrub(Scrub):
    """w + (lambda s^2)^(1/4) F^(-1/4) z (Golatkar, Achille and Soatto 2020).

    F is the retained rows' diagonal Fisher, from the stored sums, plus `damping`. An `exponent`
    of 1/2 on the variance gives this equation. The authors' code uses 1.
    """

    name = "fisher_scrub"

    def scrub(self, learner: Sgd, known: Knowledge, rows: Rows, settings: Settings) -> Scrubbed:
        diagonal = mean_curvature(learner.model, known.retained._replace(factors=[]))
        return Scrubbed(known.weights, _noise(diagonal, settings["damping"], settings))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NewtonScrub(Scrub):
    """w - B^-1 grad L_r(w) + (lambda s^2)^(1/4) B^(-1/4) z (Golatkar, Achille and Soatto 2020).

    The gradient and B, the Gauss-Newton Hessian plus `damping`, come from the stored sums.
    """

    name = "newton_scrub"

    def scrub(self, learner: Sgd, known: Knowledge, rows: Rows, settings: Settings) -> Scrubbed:
        damping = learner.decay + settings["damping"]
        step = known.curvature.solve(learner.model, known.retained_gradient(learner.decay), damping)
        return Scrubbed(known.weights - step, _noise(known.curvature, damping, settings))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GradientAscent(Scrub):
    name, reads = "gradient_ascent", "W_l, D_e"

    def scrub(self, learner: Sgd, known: Knowledge, rows: Rows, settings: Settings) -> Scrubbed:
        def climb(_: int, weights: Array) -> Array:
            return weights + settings["rate"] * jax.grad(learner.model.mean_loss)(weights, rows)

        return Scrubbed.exactly(
            jax.lax.fori_loop(0, settings["steps"].astype(int), climb, known.weights)
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FineTuning(Scrub):
    name, reads, reads_retained = "fine_tuning", "W_l, all the retained rows", True

    def scrub(self, learner: Sgd, known: Knowledge, rows: Rows, settings: Settings) -> Scrubbed:
        epochs, key = settings["epochs"].astype(int), jax.random.key(0)
        return Scrubbed.exactly(
            learner.descend(known.weights, known.origin, rows, key, epochs, settings["rate"])
        )


def _noise(curvature: Spectrum, damping: Array, settings: Settings) -> Spectrum:
    level = (settings["lambda"] * settings["spread"] ** 2) ** 0.25
    return curvature._replace(
        values=level * (curvature.values + damping) ** (-settings["exponent"] / 2)
    )
