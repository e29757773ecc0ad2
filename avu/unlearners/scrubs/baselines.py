"""The published ways to take rows out of a network, each written from its paper."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from avu.core.arrays import Code, Scalar, Vector
from avu.core.rows import Rows
from avu.learners.sgd import Sgd, momentum_epochs, momentum_sgd
from avu.models.neural import NeuralClassifier
from avu.unlearners.scrubs.scrub import (
    FORWARD,
    NoisyWeights,
    Scrub,
    Scrubbed,
    ScrubInputs,
    even_batches,
)

# SCRUB's customary temperature. The rest are chosen by hand: its rounds, the most of a round that
# its erased rows may take, and the retained rows that NegGrad+ reads for each erased one.
_TEMPERATURE, _ROUNDS, _ERASED_SHARE, _PER_ERASED = 4.0, 6, 0.25, 4


class NoScrub(Scrub):
    """Leaves the weights as they are."""

    name, reads = "none", "W_l"

    def scrub(self, model: NeuralClassifier, inputs: ScrubInputs) -> Scrubbed:
        return NoisyWeights.exactly(inputs.weights), 0.0


class FisherScrub(Scrub):
    """Adds most noise where the retained rows' mean diagonal Fisher F is least.

        W = W_l + (lambda spread^2)^(1/4) (F + damping)^(-exponent / 2) z,    z ~ N(0, I).

    Attributes:
        lambda_: The weight of forgetting in the Lagrangian.
        spread: The assumed standard deviation of the gap to the retrained weights.
        exponent: The paper's equation has 1/2, and the authors' code has 1.
        damping: Keeps the noise finite.

    References:
        Golatkar, Achille and Soatto (2020), Eternal Sunshine of the Spotless Net.
    """

    lambda_: float = 1e-10
    spread: float = 0.05
    exponent: float = 0.5
    damping: float = 1e-8

    name = "fisher_scrub"

    def scrub(self, model: NeuralClassifier, inputs: ScrubInputs) -> Scrubbed:
        fisher = jnp.maximum(inputs.after.curvature.sums.diagonal / inputs.after.n_rows, 0)
        return NoisyWeights(inputs.weights, self._scales(fisher)), inputs.erased.n_rows

    def _scales(self, curvature: Vector) -> Vector:
        level = (self.lambda_ * self.spread**2) ** 0.25
        return level * (curvature + self.damping) ** (-self.exponent / 2)


class NewtonScrub(FisherScrub):
    """Takes a Newton step on the retained rows' objective Lhat_r, and adds the same kind of noise.

        W = W_l - B^-1 grad Lhat_r(W_l) + (lambda spread^2)^(1/4) B^(-exponent / 2) z.

    B is the Kronecker-factored Hessian of Lhat_r, plus `damping`. It and the gradient come from the
    stored sums. The attributes and the source are those of `FisherScrub`.
    """

    name = "newton_scrub"

    def scrub(self, model: NeuralClassifier, inputs: ScrubInputs) -> Scrubbed:
        curvature, n = inputs.after.curvature, inputs.after.n_rows
        step = curvature.damped(curvature.damping + n * self.damping).solve(inputs.after.gradient)
        scales = self._scales((curvature.values + curvature.damping) / n)
        return NoisyWeights(inputs.weights - step, scales, curvature.bases), inputs.erased.n_rows


class SynapticDampening(Scrub):
    """Shrinks the weights that matter more to the erased rows than to the others.

    With I and I_e a weight's mean squared gradient over all the rows and over the erased ones,

        w <- min(dampening I / I_e, 1) w    where I_e > selection I.

    References:
        Foster, Schoepf and Brintrup (2024).
    """

    selection: float = 10.0
    dampening: float = 1.0

    name = "ssd"

    def scrub(self, model: NeuralClassifier, inputs: ScrubInputs) -> Scrubbed:
        both = inputs.before.curvature.sums, inputs.erased_sums
        whole, erased = (sums.squares / sums.n_rows for sums in both)
        factor = jnp.minimum(self.dampening * whole / erased, 1)
        factor = jnp.where(erased > self.selection * whole, factor, 1)
        return NoisyWeights.exactly(factor * inputs.weights), inputs.erased.n_rows


class GradientAscent(Scrub):
    """Takes `steps` of W <- W + rate grad L_e(W), for the erased rows' mean loss, within budget."""

    rate: float = 0.01
    steps: float = math.inf

    name, reads, iterative = "gradient_ascent", "W_l, D_e", True

    def scrub(self, model: NeuralClassifier, inputs: ScrubInputs) -> Scrubbed:
        def climb(_: int, weights: Vector) -> Vector:
            return weights + self.rate * jax.grad(model.mean_loss)(weights, inputs.erased)

        steps = jnp.minimum(self.steps, self.budget).astype(int)
        weights = jax.lax.fori_loop(0, steps, climb, inputs.weights)
        return NoisyWeights.exactly(weights), steps * inputs.erased.n_rows


class OnRetained(Scrub):
    """Descends a loss of its own for `budget` steps, with the learner's momentum and falling rate.

    Attributes:
        learner: The one that trained the network.
        rate: The first step's rate.
    """

    learner: Sgd
    rate: float = 0.03

    reads, reads_retained, iterative = "W_l, D_e", True, True

    def _batches(self, rows: Rows, size: int, steps: int) -> Callable[[Code], Rows]:
        """For each step, a batch of the rows."""
        at = even_batches(rows.weight, (steps, size), jax.random.key(self.seed))
        return lambda step: rows.take(at[step])

    def _key(self, step: Code) -> jax.Array:
        return jax.random.fold_in(jax.random.key(self.seed), step)


def _decay(inputs: ScrubInputs, weights: Vector) -> Scalar:
    prior = inputs.after.prior
    return (prior.precisions / inputs.after.n_rows * (weights - prior.mean) ** 2).sum() / 2


class FineTuning(OnRetained):
    """Goes on training on the retained rows, for these `epochs` if the budget allows them."""

    epochs: float = math.inf

    name, reads = "fine_tuning", "W_l"

    def scrub(self, model: NeuralClassifier, inputs: ScrubInputs) -> Scrubbed:
        wanted = jnp.ceil(self.epochs * inputs.after.n_rows / self.learner.batch)
        steps = jnp.minimum(wanted, self.budget).astype(int)
        return _trained(self, model, inputs, inputs.weights, steps, 1.0)


class ShortRetrain(OnRetained):
    """Trains from the initial weights on the retained rows, with this multiple of the `decay`."""

    decay: float = 1.0

    name, reads = "short_retrain", "W_0"

    def scrub(self, model: NeuralClassifier, inputs: ScrubInputs) -> Scrubbed:
        return _trained(self, model, inputs, inputs.after.prior.mean, self.budget, self.decay)


def _trained(
    method: OnRetained,
    model: NeuralClassifier,
    inputs: ScrubInputs,
    start: Vector,
    steps: Code,
    decay: float,
) -> Scrubbed:
    kept = method._batches(inputs.retained, method.learner.batch, method.budget)

    def loss(weights: Vector, step: Code) -> Scalar:
        own = model.losses(weights, kept(step), method._key(step)).mean()
        return own + decay * _decay(inputs, weights)

    end = momentum_sgd(lambda _: loss, start, method.rate, 1, steps)
    return NoisyWeights.exactly(end), steps * method.learner.batch


class NegGradPlus(OnRetained):
    """Descends (1 - ascent) L_r - ascent L_e, for the retained and the erased rows' mean losses.

    References:
        Kurmanji and others (2023), whose beta is 1 - ascent.
    """

    ascent: float = 0.01

    name = "neggrad_plus"

    def scrub(self, model: NeuralClassifier, inputs: ScrubInputs) -> Scrubbed:
        size, few = self.learner.batch, -(-self.learner.batch // _PER_ERASED)
        kept = self._batches(inputs.retained, size, self.budget)
        gone = self._batches(inputs.erased, few, self.budget)

        def loss(weights: Vector, step: Code) -> Scalar:
            both = jax.tree.map(lambda *parts: jnp.concatenate(parts), kept(step), gone(step))
            down, up = jnp.split(model.losses(weights, both, self._key(step)), [size])
            mixed = (1 - self.ascent) * down.mean() - self.ascent * up.mean()
            return mixed + _decay(inputs, weights)

        end = momentum_sgd(lambda _: loss, inputs.weights, self.rate, 1, self.budget)
        return NoisyWeights.exactly(end), self.budget * (size + few)


class ScrubKd(OnRetained):
    """SCRUB, which distils W_l on the retained rows and moves away from it on the erased ones.

    Let d be KL(W_l's predictions || the new network's), at a high temperature. Each round descends
    `distillation` d + L_r on retained rows. So many `ascents` of the rounds begin by climbing d on
    the erased rows. They start with the second round, since d has no slope at W_l itself.

    References:
        Kurmanji and others (2023), whose alpha is `distillation`.
    """

    distillation: float = 0.001
    ascents: float = 1

    name = "scrub_kd"

    def scrub(self, model: NeuralClassifier, inputs: ScrubInputs) -> Scrubbed:
        rounds, cost = self._rounds(model, inputs)
        return NoisyWeights.exactly(rounds[-1]), cost

    def _rounds(self, model: NeuralClassifier, inputs: ScrubInputs) -> tuple[Any, float]:
        """The weights after each round, and the cost."""
        size, count = self.learner.batch, min(_ROUNDS, self.budget)
        length = self.budget // count
        kept, gone = (
            self._batches(of, size, self.budget) for of in (inputs.retained, inputs.erased)
        )
        climbing = jnp.ceil(jnp.minimum(inputs.erased.n_rows / size, _ERASED_SHARE * length))

        def loss(turn: Code, weights: Vector, i: Code) -> Scalar:
            up, step = (turn > 0) & (turn <= self.ascents) & (i < climbing), turn * length + i
            batch = jax.tree.map(lambda *pair: jnp.where(up, *pair), gone(step), kept(step))
            logits = model.logits(weights, batch.x, self._key(step))
            teacher = jax.nn.log_softmax(model.logits(inputs.weights, batch.x) / _TEMPERATURE)
            gaps = teacher - jax.nn.log_softmax(logits / _TEMPERATURE)
            distance = _TEMPERATURE**2 * (jnp.exp(teacher) * gaps).sum(1).mean()
            down = self.distillation * distance + model.losses_of(logits, batch.y).mean()
            return jnp.where(up, -distance, down) + _decay(inputs, weights)

        def loss_in(turn: Code) -> Any:
            return lambda weights, i: loss(turn, weights, i)

        first, epoch = momentum_epochs(loss_in, inputs.weights, self.rate, count, length)

        def after(state: Any, turn: Code) -> tuple[Any, Vector]:
            return (state := epoch(turn, state)), state[0]

        rounds = jax.lax.scan(after, first, jnp.arange(count))[1]
        return rounds, (1 + FORWARD) * count * length * size


class ScrubRewind(ScrubKd):
    """SCRUB+R, which goes back to the round where the erased rows look most like unseen ones.

    That is the round whose error rate on the erased rows is nearest to the last round's on unseen
    rows of the same kind. Of equally near rounds it takes the latest.
    """

    name, reads = "scrub_rewind", "W_l, D_e, unseen rows"

    def scrub(self, model: NeuralClassifier, inputs: ScrubInputs) -> Scrubbed:
        rounds, cost = self._rounds(model, inputs)

        def error(weights: Vector, rows: Rows) -> Scalar:
            return (
                rows.weight @ model.errors_of(model.logits(weights, rows.x), rows.y) / rows.n_rows
            )

        errors = jax.lax.map(lambda weights: error(weights, inputs.erased), rounds[::-1])
        nearest = jnp.abs(errors - error(rounds[-1], inputs.unseen)).argmin()
        read = len(rounds) * inputs.erased.n_rows + inputs.unseen.n_rows
        return NoisyWeights.exactly(rounds[::-1][nearest]), cost + FORWARD * read


def baselines(learner: Sgd) -> list[Scrub]:
    """Lists the published methods, for networks that this learner trained."""
    scrubs = NoScrub(), GradientAscent(), FisherScrub(), NewtonScrub(), SynapticDampening()
    repairs = FineTuning, NegGradPlus, ScrubKd, ScrubRewind, ShortRetrain
    return [*scrubs, *(kind(learner) for kind in repairs)]
