"""The amortized scrub and repair: a short descent from W_l, with every setting learnt.

A small network reads a few numbers about the request, the step and the layer. It gives
coefficients, not coordinates, so the same parameters serve any width and any order of the units.
The scrub descends on synthetic rows that are drawn from T(D), and the repair on the retained rows.

Both are paid for by the clock. So the preconditioner is the one that T(D) already holds, and
whatever does not depend on the moving weights is computed for all the steps at once.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from avu.core.arrays import Array, Matrix, PerRow, Scalar, Vector
from avu.core.rows import Rows
from avu.learners.sgd import MOMENTUM, Sgd
from avu.models.model import total_loss
from avu.models.neural import Logits, NeuralClassifier
from avu.unlearners.invariants import Parameters, as_function, initial_parameters
from avu.unlearners.scrubs.scrub import (
    FORWARD,
    NoisyWeights,
    Scrub,
    Scrubbed,
    ScrubInputs,
    even_batches,
)

# Chosen by hand: the most input directions of a layer that keep a curvature of their own; a step's
# rows as a multiple of the learner's batch; and how many of them there are for each erased row.
_RANK, _BATCHES, _PER_ERASED = 96, 2, 8
# Chosen by hand: the share of the reads that is spread evenly over the rows, and how many times
# each synthetic row is read.
_EVEN, _READS = 0.3, 3
_TINY, _NEVER = 1e-12, 30.0


class StepCoefficients(NamedTuple):
    """The small network's outputs for one step and one layer. Each is zero before training.

    Their order, and the scales that they get below, are part of the stored format.

    Attributes:
        reset: How far back towards W_0 the descent starts.
        rate, damping, momentum, radius: The step's size, preconditioner, momentum and trust region.
        shrink, decay, anchor: Draw the weights directly to W_0, and by penalties to W_0 and to W_l.
        negative_gradient, residual: The weights of the stored gradients of these names.
        distillation: The share of a row's target that is W_l's prediction, and not its label.
        sharpen: Sharpens those predictions.
        ascent, memory, margin: The three pushes on an erased row's margin.
        suppress: Lowers the logit of a class that is erased whole.
        cover: The level of the noise that lambda adds.
    """

    reset: Array
    rate: Array
    damping: Array
    momentum: Array
    radius: Array
    shrink: Array
    decay: Array
    anchor: Array
    negative_gradient: Array
    residual: Array
    distillation: Array
    sharpen: Array
    ascent: Array
    memory: Array
    margin: Array
    suppress: Array
    cover: Array


_N_INPUTS, _N_OUTPUTS = 14, len(StepCoefficients._fields)


class LayerStart(NamedTuple):
    """One layer's part of what a descent starts from. A dense one has its bias as its first row.

    Attributes:
        weights, origin: W_l and W_0.
        negative_gradient: What the erased rows added to Lhat's gradient at W_l. It is the negative
            gradient of the retained rows' objective, if W_l is an optimum.
        residual: The whole of Lhat's gradient at W_l, which SGD left.
        curvature, bases: The leading eigenvalues and eigenvectors of the stored mean Fisher B. A
            layer without factors has its diagonal, and no bases.
    """

    weights: Matrix
    origin: Matrix
    negative_gradient: Matrix
    residual: Matrix
    curvature: Matrix
    bases: tuple[Matrix, Matrix] | None

    def solve(self, gradient: Matrix, damping: Scalar) -> Matrix:
        """Gives (B + damping)^-1 gradient. Dropped directions get the least kept curvature."""
        scale = 1 / (self.curvature + damping)
        if self.bases is None:
            return scale * gradient
        left, right = self.bases
        turned = gradient @ right
        return (scale[0] * turned + left @ ((scale - scale[0]) * (left.T @ turned))) @ right.T


class DescentStart(NamedTuple):
    """All that a descent reads of W_l, T(D) and the request.

    Attributes:
        layers: Each layer's part.
        diagonal: The diagonal of the Hessian of the objective.
        features: What the small network is told about the request.
        erased, learned: The erased rows, and W_l's logits on them.
        n_retained, decay: The number of retained rows, and the learner's weight decay.
    """

    layers: Sequence[LayerStart]
    diagonal: Vector
    features: Float[Array, " feature"]
    erased: Rows
    learned: Logits
    n_retained: Scalar
    decay: Scalar


class DescentResult(NamedTuple):
    """Where a descent ends.

    Attributes:
        mean: The weights.
        cover: The standard deviations of the noise that lambda = 1 adds, to cover what is left.
        cost: How many gradients of single rows it took.
    """

    mean: Vector
    cover: Vector
    cost: Scalar

    def noised(self, lambda_: Scalar | float) -> NoisyWeights:
        """Gives the weights under noise of the variance sqrt(lambda) cover^2."""
        return NoisyWeights(self.mean, lambda_**0.25 * self.cover)


class AmortizedScrub(Scrub):
    """Runs `descend` on synthetic rows, which have the retained rows' moments in each class.

    Attributes:
        parameters: Those of the small network, from `untrained_descent` or from training.
        learner: The one that trained the network that is scrubbed.
        lambda_: The weight of forgetting in the Lagrangian, which sets the noise.
    """

    parameters: Parameters
    learner: Sgd
    lambda_: float = 0.0

    name, iterative = "amortized_scrub", True

    def rows(self, model: NeuralClassifier, inputs: ScrubInputs) -> Rows:
        """Gives the rows to descend on."""
        count = self.budget * _BATCHES * self.learner.batch // _READS
        return inputs.synthetic_rows(self.seed, max(count, 16 * model.n_labels))

    def scrub(self, model: NeuralClassifier, inputs: ScrubInputs) -> Scrubbed:
        end = descend(model, self, descent_start(model, inputs), self.rows(model, inputs))
        return end.noised(self.lambda_), end.cost


class AmortizedRepair(AmortizedScrub):
    """Runs `descend` on the retained rows."""

    name, reads_retained = "amortized_repair", True

    def rows(self, model: NeuralClassifier, inputs: ScrubInputs) -> Rows:
        """Gives as many of the retained rows as the steps can read, from a random place on."""
        rows, most = inputs.retained, self.budget * _BATCHES * self.learner.batch
        if (n := len(rows.y)) <= most:
            return rows
        return rows.take(
            (jax.random.randint(jax.random.key(self.seed), (), 0, n) + np.arange(most)) % n
        )


def untrained_descent(width: int, depth: int, seed: int) -> Parameters:
    """Gives the parameters of a small network of this size, whose outputs are all zero."""
    return initial_parameters(_N_INPUTS, _N_OUTPUTS, width, depth, seed)


def descent_start(model: NeuralClassifier, inputs: ScrubInputs) -> DescentStart:
    """Cuts a scrub's inputs into layers, and turns their sums into means over the rows."""
    before, after, erased, weights = inputs.before, inputs.after, inputs.erased, inputs.weights
    assert before.gradient is not None and after.gradient is not None
    curvature, whole, n, layers = before.curvature, before.n_rows, after.n_rows, []
    residual = before.gradient / whole
    negative_gradient = residual - after.gradient / n
    vectors = weights, after.prior.mean, negative_gradient, residual, curvature.values / whole
    for span in model.spans:
        parts = [vector[span, None] for vector in vectors]
        if bases := curvature.bases.get(span.start):
            parts = [part.reshape(-1, len(bases[1])) for part in parts]
            parts[-1], bases = parts[-1][-_RANK:], (bases[0][:, -_RANK:], bases[1])
        layers.append(LayerStart._make([*parts, bases]))
    learned, decay = model.logits(weights, erased.x), curvature.damping / whole
    diagonal = jnp.maximum(curvature.sums.diagonal / whole, 0) + decay
    return DescentStart(
        layers, diagonal, _features(model, inputs, learned), erased, learned, n, decay
    )


def _features(model: NeuralClassifier, inputs: ScrubInputs, learned: Logits) -> jax.Array:
    """The request's size, whether it is of one class, and how hard its rows were to fit.

    The last compares their summed gradient with that of as many ordinary rows.
    """
    erased, m, n = inputs.erased, inputs.erased.n_rows, inputs.before.n_rows
    counts, squares = erased.weight @ model.one_hot(erased.y), inputs.before.curvature.sums.squares
    gradient = jax.grad(total_loss, 2)(model, erased, inputs.weights)
    return jnp.stack(
        [
            jnp.log(20 * m / n),
            2 * (counts * (counts - 1)).sum() / jnp.maximum(m * (m - 1), 1),
            3 * erased.weight @ _error(model, learned, erased.y) / m,
            jnp.log((n * gradient @ gradient / (m * squares.sum() + _TINY)).clip(0.3, 100)),
        ]
    )


def descend(
    model: NeuralClassifier, method: AmortizedScrub, start: DescentStart, rows: Rows
) -> DescentResult:
    """Goes part of the way back to W_0, and then takes preconditioned steps with momentum.

        v <- momentum v + (B + damping)^-1 g,    W <- W - rate v.

    B is the stored Kronecker-factored curvature, and g is a learnt mixture of:

    - the gradient on a batch of `rows`, towards their labels and towards W_l's predictions;
    - the stored gradients, which put back what those predictions leave out;
    - the gradients of a batch of the erased rows' margins;
    - the decay.

    Most of the gradient comes from rows that W_l fits badly, so those are read more often and
    count for less each time.

    Args:
        model: The network that is scrubbed.
        method: It gives the number of steps, the seed and the small network.
        start: From `descent_start`.
        rows: The retained rows, or synthetic ones.

    Returns:
        The last weights, with their noise. They can be differentiated in the parameters.

    References:
        Martens and Grosse (2015), for the preconditioner.
    """
    layers, erased, m, n = start.layers, start.erased, start.erased.n_rows, start.n_retained
    learner, steps, size = method.learner, method.budget, _BATCHES * method.learner.batch
    few, keys = -(-size // _PER_ERASED), jax.random.split(jax.random.key(method.seed), 3)
    n_kept, n_gone = (part.weight @ model.one_hot(part.y) for part in (rows, erased))
    absent = (n_kept == 0) & (n_gone > 0)
    c = _plan(method.parameters, start, steps, absent.any())
    # What concerns the rows is the last layer's to say. Each has the shape (step, 1, 1).
    of_rows = StepCoefficients(*(part[:, -1, None, None] for part in c))
    distilled = jax.nn.sigmoid(2 + 2 * of_rows.distillation)

    teacher = model.logits(_joined([layer.weights for layer in layers]), rows.x) - _NEVER * absent
    root = jnp.sqrt(_error(model, teacher, rows.y) + _TINY)
    often = _EVEN + (1 - _EVEN) * root * rows.n_rows / (rows.weight @ root)
    at = even_batches(rows.weight * often, (steps, size), keys[0])
    taught = jax.nn.softmax(teacher[at] * jnp.exp(0.1 * of_rows.sharpen))
    targets = distilled * taught + (1 - distilled) * model.one_hot(rows.y[at])
    kept = targets, 1 / (size * often[at, None]), of_rows.suppress * absent

    gone = even_batches(erased.weight, (steps, few), keys[1])
    unfitted = _error(model, start.learned, erased.y)[gone, None]
    share = distilled * m / (2 * n * few)
    steady = of_rows.memory * unfitted + 0.05 * of_rows.margin
    pushed = model.one_hot(erased.y[gone]), share * of_rows.ascent, share * steady

    # Below this curvature, the learner itself does not converge.
    path = learner.learning_rate / (1 - MOMENTUM) * learner.epochs * n / learner.batch / 2
    pace, distilled = np.float32(1 - np.arange(steps)[:, None] / steps), distilled[:, 0]
    by_layer = c._replace(
        rate=pace * 0.3 * jnp.exp(c.rate),
        damping=6 * (start.decay + 1 / path) * jnp.exp(c.damping),
        momentum=jax.nn.sigmoid(0.5 + c.momentum),
        radius=jnp.exp(c.radius),
        shrink=pace * 0.3 / steps * c.shrink,
        decay=(1 - distilled) * start.decay * jnp.exp(c.decay / 2),
        anchor=distilled * start.decay * jnp.exp(c.anchor),
        negative_gradient=distilled * (1 + 0.5 * c.negative_gradient),
        residual=distilled * 0.5 * c.residual,
    )

    def step(state: tuple[list[Matrix], list[Matrix]], now: Any) -> tuple[Any, None]:
        x, (wanted, weight, lowered), pushes, coefficients, t = now
        dropping = jax.random.fold_in(keys[2], t)
        logits, backward = jax.vjp(lambda w: model.logits(_joined(w), x, dropping), state[0])
        slopes = weight * (jax.nn.softmax(logits[:size] + lowered) - wanted)
        (gradients,) = backward(jnp.concatenate([slopes, _pushes(logits[size:], *pushes)]))
        parts = enumerate(zip(layers, *state, gradients, strict=True))
        moved = [_moved(StepCoefficients(*(c[i] for c in coefficients)), *own) for i, own in parts]
        return ([w for w, _ in moved], [v for _, v in moved]), None

    starts = [
        layer.weights + share * (layer.origin - layer.weights)
        for layer, share in zip(layers, jax.nn.sigmoid(2 * c.reset[0] - 3), strict=True)
    ]
    x = jnp.concatenate([jnp.asarray(rows.x)[at], jnp.asarray(erased.x)[gone]], 1)
    each_step = x, kept, pushed, by_layer, np.arange(steps, dtype=np.int32)
    (ends, _), _ = jax.lax.scan(step, (starts, [0 * w for w in starts]), each_step)
    sizes = np.array([layer.weights.size for layer in layers])
    cover = start.diagonal**-0.25 * jnp.repeat(0.2 * jnp.exp(c.cover[-1]), sizes)
    return DescentResult(_joined(ends), cover, m + FORWARD * len(rows.y) + steps * (size + few))


def _moved(
    c: StepCoefficients, layer: LayerStart, w: Matrix, v: Matrix, g: Matrix
) -> tuple[Matrix, Matrix]:
    """One layer's next weights and velocity, given the batch's gradient g."""
    g += c.decay * (w - layer.origin) + c.anchor * (w - layer.weights)
    g += c.residual * layer.residual - c.negative_gradient * layer.negative_gradient
    move = layer.solve(g, c.damping)
    # The curvature is W_l's, so a step that would change the predictions much is cut.
    v = c.momentum * v + move / jnp.sqrt(1 + jnp.vdot(g, move) / c.radius)
    return w - c.rate * v - c.shrink * (w - layer.origin), v


def _plan(
    parameters: Parameters, start: DescentStart, steps: int, whole: Array
) -> StepCoefficients:
    """Runs the small network for each step and layer. `whole` says that a class is erased."""
    # How hard a whole class was to fit says nothing of whether its rows were memorised.
    features = jnp.where(whole & (np.arange(4) >= 2), 0, start.features)
    time, count = np.linspace(0, 1, steps)[:, None], len(start.layers)
    diagonal = np.array([layer.bases is None for layer in start.layers])
    inputs = [
        *features,
        whole,
        *(np.cos(np.pi * k * time) for k in (1, 2, 3)),
        np.exp(-10 * time),
        np.exp(10 * (time - 1)),
        np.arange(count) == 0,
        np.arange(count) == count - 1,
        diagonal,
        1.0,
    ]
    stacked = jnp.stack([jnp.broadcast_to(jnp.float32(x), (steps, count)) for x in inputs], -1)
    outputs = as_function(parameters)(stacked.reshape(-1, _N_INPUTS)).astype(stacked.dtype)
    plan = StepCoefficients(*5 * jnp.tanh(outputs.T / 5).reshape(_N_OUTPUTS, steps, count))
    # Training does not find its way from editing W_l to leaving it, so memorised rows start there.
    memorised = 4 * jax.nn.sigmoid(4 * (features[-1] - 1.2))
    plan = plan._replace(reset=plan.reset + memorised, distillation=plan.distillation - memorised)
    # A diagonal understates the curvature. Full steps on it diverge, and then teach nothing.
    plan = plan._replace(radius=plan.radius - np.float32(3.5) * diagonal)
    # Predictions that leave out an erased class already hold its gradient.
    return plan._replace(negative_gradient=plan.negative_gradient - 2 * whole)


def _error(model: NeuralClassifier, logits: Logits, y: PerRow) -> jax.Array:
    return jax.nn.sigmoid(-model.margins_of(logits, y))


def _joined(parts: Sequence[Matrix]) -> Vector:
    return jnp.concatenate([part.ravel() for part in parts])


def _pushes(logits: Logits, own: Array, while_fitted: Array, steady: Array) -> Logits:
    """The slope in the logits of the pushes on erased rows' margins. `own` marks their labels.

    They act on the margin because a row that is fitted well has no gradient in its loss.
    """
    p = jax.nn.softmax(logits)
    now, others = (own * p).sum(1, keepdims=True), ~own * p
    slope = own - others / (others.sum(1, keepdims=True) + 1e-9)
    return (while_fitted * now * (1.1 - now) + steady) * slope
