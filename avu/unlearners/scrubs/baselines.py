"""The published ways to take rows out of a network, each written from its paper."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct

from avu.core.arrays import Code, Scalar, Vector
from avu.core.rows import Rows
from avu.learners.sgd import Sgd, momentum_sgd
from avu.models.neural import NeuralClassifier
from avu.unlearners.scrubs.scrub import (
    FORWARD,
    NoisyWeights,
    Scrub,
    Scrubbed,
    ScrubInputs,
    ScrubRepair,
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

    name, tuned = "fisher_scrub", ("lambda_", "spread", "exponent", "damping")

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

    name, tuned = "ssd", ("selection", "dampening")

    def scrub(self, model: NeuralClassifier, inputs: ScrubInputs) -> Scrubbed:
        both = inputs.before.curvature.sums, inputs.erased_sums
        whole, erased = (sums.squares / sums.n_rows for sums in both)
        factor = jnp.minimum(self.dampening * whole / erased, 1)
        factor = jnp.where(erased > self.selection * whole, factor, 1)
        return NoisyWeights.exactly(factor * inputs.weights), inputs.erased.n_rows


class GradientAscent(Scrub):
    """Takes so many `steps` of W <- W + rate grad L_e(W), for the erased rows' mean loss L_e."""

    rate: float = 0.01
    steps: float = 10

    name, reads, tuned = "gradient_ascent", "W_l, D_e", ("rate", "steps")

    def scrub(self, model: NeuralClassifier, inputs: ScrubInputs) -> Scrubbed:
        def climb(_: int, weights: Vector) -> Vector:
            return weights + self.rate * jax.grad(model.mean_loss)(weights, inputs.erased)

        steps = jnp.asarray(self.steps, int)
        weights = jax.lax.fori_loop(0, steps, climb, inputs.weights)
        return NoisyWeights.exactly(weights), steps * inputs.erased.n_rows


class FineTuning(ScrubRepair):
    """Goes on with the `learner` on the retained rows, from this `rate` and for these `epochs`."""

    learner: Sgd
    rate: float = 0.03
    epochs: float = 3

    name, reads, tuned = "fine_tuning", "W_l, all the retained rows", ("rate", "epochs")

    def scrub(self, model: NeuralClassifier, inputs: ScrubInputs, retained: Rows) -> Scrubbed:
        epochs, prior, key = jnp.asarray(self.epochs, int), inputs.after.prior, jax.random.key(0)
        end = self.learner.descend(model, prior, retained, inputs.weights, key, epochs, self.rate)
        return NoisyWeights.exactly(end), epochs * retained.n_rows


class BudgetedRepair(ScrubRepair):
    """Descends a loss of its own from W_l, with the learner's momentum, decay and falling rate.

    Attributes:
        learner: The one that trained the network.
        share: It stops at this share of a retrain's cost.
        rate: The first step's rate.
    """

    learner: Sgd
    share: float = struct.field(pytree_node=False)
    rate: float = 0.03

    def _batches(
        self, inputs: ScrubInputs, retained: Rows, n_erased: int
    ) -> Callable[[Code], tuple[Rows, Rows]]:
        """For each step that can fit into the share, a batch of retained rows and one of erased."""
        size, key = self.learner.batch, jax.random.key(inputs.seed)
        most = int(self.share * self.learner.epochs * len(retained.y) / size) + 1
        kept = even_batches(retained.weight, (most, size), key)
        gone = even_batches(inputs.erased.weight, (most, n_erased), key)
        return lambda step: (retained.take(kept[step]), inputs.erased.take(gone[step]))

    def _descend(
        self, inputs: ScrubInputs, loss: Callable[[Vector, Code, jax.Array], Scalar], steps: Code
    ) -> NoisyWeights:
        def penalised(weights: Vector, step: Code) -> Scalar:
            key, after = jax.random.fold_in(jax.random.key(inputs.seed), step), inputs.after
            return loss(weights, step, key) - after.prior.log_density(weights) / after.n_rows

        end = momentum_sgd(lambda _: penalised, inputs.weights, self.rate, 1, steps)
        return NoisyWeights.exactly(end)


class NegGradPlus(BudgetedRepair):
    """Descends (1 - ascent) L_r - ascent L_e, for the retained and the erased rows' mean losses.

    References:
        Kurmanji and others (2023), whose beta is 1 - ascent.
    """

    ascent: float = 0.01

    name, tuned = "neggrad_plus", ("rate", "ascent")

    def scrub(self, model: NeuralClassifier, inputs: ScrubInputs, retained: Rows) -> Scrubbed:
        few = -(-self.learner.batch // _PER_ERASED)
        batches, size = self._batches(inputs, retained, few), self.learner.batch + few

        def loss(weights: Vector, step: Code, key: jax.Array) -> Scalar:
            down, up = (model.losses(weights, batch, key).mean() for batch in batches(step))
            return (1 - self.ascent) * down - self.ascent * up

        steps = (self.share * (self.learner.epochs * retained.n_rows) // size).astype(int)
        return self._descend(inputs, loss, steps), steps * size


class ScrubKd(BudgetedRepair):
    """SCRUB, which distils W_l on the retained rows and moves away from it on the erased ones.

    Let d be KL(W_l's predictions || the new network's), at a high temperature. Each round descends
    `distillation` d + L_r on retained rows. The first `ascents` rounds begin by climbing d on the
    erased rows.

    References:
        Kurmanji and others (2023), whose alpha is `distillation`.
    """

    distillation: float = 0.001
    ascents: float = 1

    name, tuned = "scrub_kd", ("rate", "distillation", "ascents")

    def scrub(self, model: NeuralClassifier, inputs: ScrubInputs, retained: Rows) -> Scrubbed:
        size, n = self.learner.batch, inputs.before.n_rows
        batches = self._batches(inputs, retained, size)
        # W_l's predictions are paid for once for each row that is read.
        budget = self.share * (self.learner.epochs * retained.n_rows)
        steps = (jnp.maximum(budget - FORWARD * n, budget / (1 + FORWARD)) // size).astype(int)
        length = -(-steps // _ROUNDS)
        climbing = jnp.ceil(jnp.minimum(inputs.erased.n_rows / size, _ERASED_SHARE * length))

        def loss(weights: Vector, step: Code, key: jax.Array) -> Scalar:
            up = (step // length < self.ascents) & (step % length < climbing)
            batch = jax.tree.map(lambda kept, gone: jnp.where(up, gone, kept), *batches(step))
            logits = model.logits(weights, batch.x, key)
            teacher = jax.nn.log_softmax(model.logits(inputs.weights, batch.x) / _TEMPERATURE)
            gaps = teacher - jax.nn.log_softmax(logits / _TEMPERATURE)
            distance = _TEMPERATURE**2 * (jnp.exp(teacher) * gaps).sum(1).mean()
            down = self.distillation * distance + model.losses_of(logits, batch.y).mean()
            return jnp.where(up, -distance, down)

        read = steps * size
        return self._descend(inputs, loss, steps), read + FORWARD * jnp.minimum(read, n)


def baselines(learner: Sgd, share: float) -> list[Scrub | ScrubRepair]:
    """Lists every baseline. Those that stop at a budget get this share of a retrain's cost."""
    scrubs = NoScrub(), GradientAscent(), FisherScrub(), NewtonScrub(), SynapticDampening()
    return [*scrubs, FineTuning(learner), NegGradPlus(learner, share), ScrubKd(learner, share)]
