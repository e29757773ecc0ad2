"""The published ways to take rows out of a network, each written from its paper."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from avu.core.arrays import Code, Scalar, Vector
from avu.core.rows import Rows
from avu.scrubbing.classifier import MOMENTUM, Sgd
from avu.scrubbing.scrubs import (
    FORWARD,
    Knowledge,
    Scrub,
    Scrubbed,
    Settings,
    Spectrum,
    evenly_drawn,
    mean_curvature,
    one_pass,
)

# SCRUB's customary temperature. The rest are chosen by hand: its rounds, the most of a round that
# its erased rows may take, and the retained rows that NegGrad+ reads for each erased one.
_TEMPERATURE, _ROUNDS, _ERASED_SHARE, _PER_ERASED = 4.0, 6, 0.25, 4
_NOISE_KEYS = ("lambda", "spread", "exponent", "damping")


@jax.tree_util.register_static
class NoScrub(Scrub):
    name, reads = "none", "W_l"

    def scrub(self, learner: Sgd, known: Knowledge, rows: Rows, settings: Settings) -> Scrubbed:
        return Scrubbed.exactly(known.weights)


@jax.tree_util.register_static
class FisherScrub(Scrub):
    """w + (lambda s^2)^(1/4) F^(-1/4) z (Golatkar, Achille and Soatto 2020).

    F is the retained rows' diagonal Fisher, from the stored sums, plus `damping`. An `exponent`
    of 1/2 on the variance gives this equation. The authors' code uses 1.
    """

    name, keys = "fisher_scrub", _NOISE_KEYS

    def scrub(self, learner: Sgd, known: Knowledge, rows: Rows, settings: Settings) -> Scrubbed:
        diagonal = mean_curvature(learner.model, known.retained._replace(factors=[]))
        noise = _noise(diagonal, settings["damping"], settings)
        return Scrubbed(known.weights, noise, one_pass(learner, known))


@jax.tree_util.register_static
class NewtonScrub(Scrub):
    """w - B^-1 grad L_r(w) + (lambda s^2)^(1/4) B^(-1/4) z (Golatkar, Achille and Soatto 2020).

    The gradient and B, the Gauss-Newton Hessian plus `damping`, come from the stored sums.
    """

    name, keys = "newton_scrub", _NOISE_KEYS

    def scrub(self, learner: Sgd, known: Knowledge, rows: Rows, settings: Settings) -> Scrubbed:
        damping = learner.decay + settings["damping"]
        step = known.curvature.solve(learner.model, known.retained_gradient(learner.decay), damping)
        noise = _noise(known.curvature, damping, settings)
        return Scrubbed(known.weights - step, noise, one_pass(learner, known))


@jax.tree_util.register_static
class SynapticDampening(Scrub):
    """Where I_e > selection I, w becomes min(dampening I / I_e, 1) w.

    (Foster, Schoepf and Brintrup 2024.) I and I_e are a weight's mean squared gradient over all
    the rows and over the erased ones.
    """

    name, keys = "ssd", ("selection", "dampening")

    def scrub(self, learner: Sgd, known: Knowledge, rows: Rows, settings: Settings) -> Scrubbed:
        whole, erased = (sums.squares / sums.n_rows for sums in (known.stored, known.erased))
        factor = jnp.minimum(settings["dampening"] * whole / erased, 1)
        factor = jnp.where(erased > settings["selection"] * whole, factor, 1)
        return Scrubbed.exactly(factor * known.weights, one_pass(learner, known))


@jax.tree_util.register_static
class GradientAscent(Scrub):
    name, reads, keys = "gradient_ascent", "W_l, D_e", ("rate", "steps")

    def scrub(self, learner: Sgd, known: Knowledge, rows: Rows, settings: Settings) -> Scrubbed:
        def climb(_: int, weights: Vector) -> Vector:
            return weights + settings["rate"] * jax.grad(learner.model.mean_loss)(weights, rows)

        steps = settings["steps"].astype(int)
        weights = jax.lax.fori_loop(0, steps, climb, known.weights)
        return Scrubbed.exactly(weights, steps * one_pass(learner, known))


@jax.tree_util.register_static
class FineTuning(Scrub):
    name, reads, source = "fine_tuning", "W_l, all the retained rows", "retained"
    keys = ("rate", "epochs")

    def scrub(self, learner: Sgd, known: Knowledge, rows: Rows, settings: Settings) -> Scrubbed:
        epochs, key = settings["epochs"].astype(int), jax.random.key(0)
        weights = learner.descend(known.weights, known.origin, rows, key, epochs, settings["rate"])
        return Scrubbed.exactly(weights, epochs / learner.epochs)


@jax.tree_util.register_static
@dataclass(frozen=True)
class NegGradPlus(Scrub):
    """Descends beta L_r - (1 - beta) L_e (Kurmanji and others 2023). `ascent` is 1 - beta.

    It stops at this `share` of a retrain's cost.
    """

    share: float

    name, reads, source = "neggrad_plus", "W_l, D_e, retained rows", "retained"
    keys = ("rate", "ascent")

    def scrub(self, learner: Sgd, known: Knowledge, rows: Rows, settings: Settings) -> Scrubbed:
        model, ascent, few = learner.model, settings["ascent"], -(-learner.batch // _PER_ERASED)
        retrain, most = learner.epochs * known.retained.n_rows, _most(learner, self.share, rows)
        kept = _batches(known, rows, (most, learner.batch))
        gone = _batches(known, known.request, (most, few))

        def loss(weights: Vector, step: Code, key: jax.Array) -> Scalar:
            down, up = (model.losses(weights, part(step), key).mean() for part in (kept, gone))
            return (1 - ascent) * down - ascent * up

        steps = (self.share * retrain // (learner.batch + few)).astype(int)
        weights = _minimised(learner, known, loss, steps, settings["rate"])
        return Scrubbed.exactly(weights, steps * (learner.batch + few) / retrain)


@jax.tree_util.register_static
@dataclass(frozen=True)
class ScrubKd(Scrub):
    """SCRUB (Kurmanji and others 2023), within this `share` of a retrain's cost.

    With d = KL(W_l's predictions || the student's), each round descends alpha d + L on retained
    rows. The first `ascents` rounds begin by climbing d on the erased rows. Alpha is
    `distillation`.
    """

    share: float

    name, reads, source = "scrub_kd", "W_l, D_e, retained rows", "retained"
    keys = ("rate", "distillation", "ascents")

    def scrub(self, learner: Sgd, known: Knowledge, rows: Rows, settings: Settings) -> Scrubbed:
        model, size, retrain = learner.model, learner.batch, learner.epochs * known.retained.n_rows
        shape = _most(learner, self.share, rows), size
        kept, gone = (_batches(known, part, shape) for part in (rows, known.request))
        # W_l's predictions are paid for once for each row that is read.
        budget, n = self.share * retrain, known.stored.n_rows
        steps = (jnp.maximum(budget - FORWARD * n, budget / (1 + FORWARD)) // size).astype(int)
        length = -(-steps // _ROUNDS)
        climbing = jnp.ceil(jnp.minimum(known.erased.n_rows / size, _ERASED_SHARE * length))

        def loss(weights: Vector, step: Code, key: jax.Array) -> Scalar:
            up = (step // length < settings["ascents"]) & (step % length < climbing)
            batch = jax.tree.map(lambda *pair: jnp.where(up, *pair), gone(step), kept(step))
            logits = model.logits(weights, batch.x, key)
            teacher = jax.nn.log_softmax(model.logits(known.weights, batch.x) / _TEMPERATURE)
            gaps = teacher - jax.nn.log_softmax(logits / _TEMPERATURE)
            distance = _TEMPERATURE**2 * (jnp.exp(teacher) * gaps).sum(1).mean()
            down = settings["distillation"] * distance + model.losses_of(logits, batch.y).mean()
            return jnp.where(up, -distance, down)

        weights, read = _minimised(learner, known, loss, steps, settings["rate"]), steps * size
        return Scrubbed.exactly(weights, (read + FORWARD * jnp.minimum(read, n)) / retrain)


def within(share: float) -> list[Scrub]:
    """Every baseline. Those that stop at a budget get this share of a retrain's cost."""
    blind = NoScrub(), GradientAscent(), FisherScrub(), NewtonScrub(), SynapticDampening()
    return [*blind, FineTuning(), NegGradPlus(share), ScrubKd(share)]


def _most(learner: Sgd, share: float, rows: Rows) -> int:
    """No more steps than this fit into the share."""
    return int(share * learner.epochs * len(rows.y) / learner.batch) + 1


def _batches(known: Knowledge, rows: Rows, shape: tuple[int, int]) -> Callable[[Code], Rows]:
    order = evenly_drawn(rows.weight, shape, jax.random.key(known.seed))
    return lambda step: rows.take(order[step])


def _minimised(
    learner: Sgd,
    known: Knowledge,
    loss: Callable[[Vector, Code, jax.Array], Scalar],
    steps: Code,
    rate: Scalar,
) -> Vector:
    """From W_l, with the learner's own momentum, decay and falling rate."""

    def step(i: Code, state: tuple[Vector, Vector]) -> tuple[Vector, Vector]:
        weights, velocity = state
        gradient = jax.grad(loss)(weights, i, jax.random.fold_in(jax.random.key(known.seed), i))
        velocity = MOMENTUM * velocity + gradient + learner.decay * (weights - known.origin)
        pace = rate * (1 + jnp.cos(jnp.pi * i / steps)) / 2
        return weights - pace.astype(weights.dtype) * velocity, velocity

    return jax.lax.fori_loop(0, steps, step, (known.weights, jnp.zeros_like(known.weights)))[0]


def _noise(curvature: Spectrum, damping: Scalar | float, settings: Settings) -> Spectrum:
    level = (settings["lambda"] * settings["spread"] ** 2) ** 0.25
    shape = (curvature.values + damping) ** (-settings["exponent"] / 2)
    return curvature._replace(values=level * shape)
