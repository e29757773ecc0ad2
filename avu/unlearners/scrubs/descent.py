"""The amortized scrub and repair: a short descent from W_l, with every setting learnt.

A small network reads a few numbers about the request, the step and the layer. It gives
coefficients, not coordinates, so the same parameters serve any width and any order of the units.
The scrub descends on synthetic rows that are drawn from T(D), and the repair on the retained rows.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Float

from avu.core.arrays import Array, Code, Matrix, PerRow, Scalar, Vector
from avu.core.rows import Rows
from avu.learners.sgd import MOMENTUM, Sgd
from avu.models.neural import Logits, NeuralClassifier
from avu.unlearners.invariants import Parameters, as_function, initial_parameters
from avu.unlearners.scrubs.scrub import (
    FORWARD,
    NoisyWeights,
    Scrub,
    Scrubbed,
    ScrubInputs,
    ScrubRepair,
    even_batches,
)

# Chosen by hand: the most input directions of a layer that keep a curvature of their own, and
# how many other rows a step reads for each erased one.
_RANK, _PER_ERASED = 96, 24
# Chosen by hand: the share of the reads that is spread evenly over the rows.
_EVEN = 0.2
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
        sharpen, smooth: Sharpen those predictions, and smooth the labels.
        contract: Moves each row towards the mean of its class.
        ascent, memory, margin: The three pushes on an erased row's margin.
        suppress: Lowers the logit of a class that is erased whole.
        spread, cover: The two levels of the final noise, as in `DescentResult`.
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
    smooth: Array
    contract: Array
    ascent: Array
    memory: Array
    margin: Array
    suppress: Array
    spread: Array
    cover: Array


_N_INPUTS, _N_OUTPUTS = 13, len(StepCoefficients._fields)


class LayerStart(NamedTuple):
    """One layer's part of what a descent starts from. A dense one has its bias as its first row.

    Attributes:
        weights, origin: W_l and W_0.
        negative_gradient: What the erased rows added to Lhat's gradient at W_l. It is the negative
            gradient of the retained rows' objective, if W_l is an optimum.
        residual: The whole of Lhat's gradient at W_l, which SGD left.
        curvature, bases: The leading eigenvalues and eigenvectors of the retained rows' mean
            Fisher B. A layer without factors has its diagonal, and no bases.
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
        diagonal: The diagonal of the Hessian of the retained rows' objective.
        features: What the small network is told about the request.
        erased, learned: The erased rows, and W_l's logits on them.
        n_retained, decay: The number of retained rows, and the learner's weight decay.
        seed: For the descent's random choices.
    """

    layers: Sequence[LayerStart]
    diagonal: Vector
    features: Float[Array, " feature"]
    erased: Rows
    learned: Logits
    n_retained: Scalar
    decay: Scalar
    seed: Code


class DescentBudget(NamedTuple):
    """So many `steps`, within this `share` of what the `learner` spends on up to `n_rows` rows."""

    learner: Sgd
    steps: int
    share: float
    n_rows: int


class DescentResult(NamedTuple):
    """Where a descent ends.

    Attributes:
        mean: The weights.
        spread: The standard deviations of the noise that imitates retraining's own.
        cover: Those of the noise that lambda = 1 adds, to cover what is left of the erased rows.
        cost: How many gradients of single rows it took.
    """

    mean: Vector
    spread: Vector
    cover: Vector
    cost: Scalar

    def noised(self, lambda_: Scalar | float) -> NoisyWeights:
        """Gives the weights under noise of the variance spread^2 + sqrt(lambda) cover^2."""
        return NoisyWeights(self.mean, jnp.hypot(self.spread, lambda_**0.25 * self.cover))


class AmortizedScrub(Scrub):
    """Runs `descend` on synthetic rows, which have the retained rows' moments in each class.

    Attributes:
        parameters: Those of the small network, from `untrained_descent` or from training.
        budget: The descent's length and cost.
        lambda_: The weight of forgetting in the Lagrangian, which sets the noise.
    """

    parameters: Parameters
    budget: DescentBudget = struct.field(pytree_node=False)
    lambda_: float = 0.0

    name, tuned = "amortized_scrub", ("lambda_",)

    def scrub(self, model: NeuralClassifier, inputs: ScrubInputs) -> Scrubbed:
        rows = inputs.synthetic_rows(self.seed)
        end = descend(model, self.budget, self.parameters, descent_start(model, inputs), rows)
        return end.noised(self.lambda_), end.cost


class AmortizedRepair(ScrubRepair):
    """Runs `descend` on the retained rows. Its attributes are those of `AmortizedScrub`."""

    parameters: Parameters
    budget: DescentBudget = struct.field(pytree_node=False)

    name, reads = "amortized_repair", "W_l, T(D), D_e, retained rows"

    def scrub(self, model: NeuralClassifier, inputs: ScrubInputs, retained: Rows) -> Scrubbed:
        end = descend(model, self.budget, self.parameters, descent_start(model, inputs), retained)
        return end.noised(0.0), end.cost


class _Queue(NamedTuple):
    """Chooses the rows that a step reads.

    Most of the gradient comes from rows with a high `error`, which is one less the probability of
    their label, so their turn comes sooner. A row counts for the steps that it `waited`, so all
    count equally in the end.
    """

    error: jax.Array
    waited: jax.Array

    @classmethod
    def of(cls, error: jax.Array, weight: PerRow, size: Scalar, key: jax.Array) -> "_Queue":
        priority = _priority(error, weight)
        period = priority.sum() / (size * priority + _TINY)
        phase = jax.random.uniform(key, error.shape, error.dtype)
        return cls(error, 1 + (period - 1).clip(0) * phase)

    def next(self, weight: PerRow, most: int, size: Scalar) -> tuple[jax.Array, PerRow]:
        """The rows, and their weights. Only the first `size` count."""
        at = jax.lax.top_k(self.waited * _priority(self.error, weight), most)[1]
        return at, (np.arange(most) < size) * (self.waited * weight / weight.sum())[at]

    def after(self, at: jax.Array, read: Array, error: PerRow) -> "_Queue":
        """Notes the new errors of the rows that were `read`. JAX drops the others' updates."""
        at = jnp.where(read, at, len(self.error))
        return _Queue(self.error.at[at].set(error), self.waited.at[at].set(0) + 1)


_State: TypeAlias = tuple[list[Matrix], list[Matrix], _Queue]


def _priority(error: PerRow, weight: PerRow) -> PerRow:
    """A constant plus the root of the error, scaled to a mean of 1."""
    root = jnp.sqrt(error + _TINY)
    return (weight > 0) * (_EVEN + (1 - _EVEN) * root * weight.sum() / (weight @ root))


def untrained_descent(width: int, depth: int, seed: int) -> Parameters:
    """Gives the parameters of a small network of this size, whose outputs are all zero."""
    return initial_parameters(_N_INPUTS, _N_OUTPUTS, width, depth, seed)


def descent_start(model: NeuralClassifier, inputs: ScrubInputs) -> DescentStart:
    """Cuts a scrub's inputs into layers, and turns their sums into means over the rows."""
    (before, after, erased), weights, n = inputs, inputs.weights, inputs.after.n_rows
    assert before.gradient is not None and after.gradient is not None
    curvature, residual, layers = after.curvature, before.gradient / before.n_rows, []
    negative_gradient = residual - after.gradient / n
    vectors = weights, after.prior.mean, negative_gradient, residual, curvature.values / n
    for span in model.spans:
        parts = [vector[span, None] for vector in vectors]
        if bases := curvature.bases.get(span.start):
            parts = [part.reshape(-1, len(bases[1])) for part in parts]
            parts[-1], bases = parts[-1][-_RANK:], (bases[0][:, -_RANK:], bases[1])
        layers.append(LayerStart._make([*parts, bases]))
    learned, decay = model.logits(weights, erased.x), curvature.damping / n
    diagonal = jnp.maximum(curvature.sums.diagonal / n, 0) + decay
    features = _features(model, inputs, learned)
    return DescentStart(layers, diagonal, features, erased, learned, n, decay, inputs.seed)


def _features(model: NeuralClassifier, inputs: ScrubInputs, learned: Logits) -> jax.Array:
    """The request's size, whether it is of one class, and how hard its rows were to fit."""
    erased, m, n = inputs.erased, inputs.erased.n_rows, inputs.before.n_rows
    counts, whole = erased.weight @ model.one_hot(erased.y), inputs.before.curvature.sums
    relative_fisher = n * inputs.erased_sums.diagonal.sum() / (m * whole.diagonal.sum() + _TINY)
    return jnp.stack(
        [
            jnp.log(20 * m / n),
            2 * (counts * (counts - 1)).sum() / jnp.maximum(m * (m - 1), 1),
            3 * erased.weight @ _error(model, learned, erased.y) / m,
            jnp.log(relative_fisher.clip(0.3, 100)),
        ]
    )


def descend(
    model: NeuralClassifier,
    budget: DescentBudget,
    parameters: Parameters,
    start: DescentStart,
    rows: Rows,
) -> DescentResult:
    """Goes part of the way back to W_0, and then takes preconditioned steps with momentum.

        v <- momentum v + (B + damping)^-1 g,    W <- W - rate v.

    B is the retained rows' Kronecker-factored curvature, and g is a learnt mixture of:

    - the gradient on a batch of `rows`, towards their labels and towards W_l's predictions;
    - the stored gradients, which put back what those predictions leave out;
    - the gradients of a batch of the erased rows' margins;
    - the decay.

    Args:
        model: The network that is scrubbed.
        budget: The number of steps, and their cost.
        parameters: Those of the small network, which gives the `StepCoefficients`.
        start: From `descent_start`.
        rows: The retained rows, or synthetic ones.

    Returns:
        The last weights, with their noise. They can be differentiated in the parameters.

    References:
        Martens and Grosse (2015), for the preconditioner.
    """
    layers, erased, m, n = start.layers, start.erased, start.erased.n_rows, start.n_retained
    learner, steps, decay = budget.learner, budget.steps, start.decay
    n_kept, n_gone = (part.weight @ model.one_hot(part.y) for part in (rows, erased))
    absent = (n_kept == 0) & (n_gone > 0)
    plan = _plan(parameters, start, steps, absent.any())
    keys = jax.random.split(jax.random.key(start.seed), 4)
    readable = max(steps, int(budget.share * learner.epochs * budget.n_rows))
    most = min(readable // steps, len(rows.y))
    few = -(-most // _PER_ERASED)
    # The erased rows' sums are paid for, and so is one pass of the candidates through W_l.
    fixed = m + steps * few
    left = jnp.maximum(budget.share * learner.epochs * n - fixed, 2 * steps)
    rows = _candidates(rows, readable, left, keys[0])
    spent = FORWARD * jnp.count_nonzero(rows.weight).astype(m.dtype)
    size = ((left - spent) // steps).clip(1, most)
    teacher = model.logits(_joined([layer.weights for layer in layers]), rows.x) - _NEVER * absent
    gone = even_batches(erased.weight, (steps, few), keys[2])
    own = rows.weight[:, None] * model.one_hot(rows.y)
    centres = (own / (own.sum(0) + _TINY)).T @ rows.x
    # Below this curvature, the learner itself does not converge.
    path = learner.learning_rate / (1 - MOMENTUM) * learner.epochs * n / learner.batch / 2
    least = decay + 1 / path

    def gradients(
        weights: list[Matrix], queue: _Queue, t: Code, c: StepCoefficients
    ) -> tuple[list[Matrix], _Queue]:
        at, weight = queue.next(rows.weight, most, size)
        batch, pushed = rows.take(at), erased.take(gone[t])
        x = batch.x + 0.1 * c.contract * (centres[batch.y.astype(int)] - batch.x)
        x, dropping = jnp.concatenate([x, pushed.x]), jax.random.fold_in(keys[3], t)
        logits, backward = jax.vjp(lambda w: model.logits(_joined(w), x, dropping), weights)
        labels, erased_labels = model.one_hot(batch.y), model.one_hot(pushed.y)
        kept = _kept_slopes(c, logits[:most] + c.suppress * absent, teacher[at], labels)
        away = _erased_slopes(c, logits[most:], start.learned[gone[t]], erased_labels)
        error = jax.lax.stop_gradient(_error(model, logits[:most], batch.y))
        slopes = jnp.concatenate([kept * weight[:, None], away * m / (n * few)])
        return backward(slopes)[0], queue.after(at, weight > 0, error)

    def step(t: jax.Array, state: _State) -> _State:
        now = [StepCoefficients(*part) for part in plan[t]]
        pace, share, moved = (1 - t / steps).astype(m.dtype), _distilled(now[-1]), []
        slopes, queue = gradients(state[0], state[2], t, now[-1])
        for layer, c, w, v, g in zip(layers, now, *state[:2], slopes, strict=True):
            g += (1 - share) * decay * jnp.exp(c.decay / 2) * (w - layer.origin)
            g += share * decay * jnp.exp(c.anchor) * (w - layer.weights)
            g += share * 0.5 * c.residual * layer.residual
            g -= share * (1 + 0.5 * c.negative_gradient) * layer.negative_gradient
            move = layer.solve(g, 6 * least * jnp.exp(c.damping))
            # The curvature is W_l's, so a step that would change the predictions much is cut.
            move /= jnp.sqrt(1 + jnp.vdot(g, move) / jnp.exp(c.radius))
            v = jax.nn.sigmoid(0.5 + c.momentum) * v + move
            shrink = 0.3 / steps * c.shrink * (w - layer.origin)
            moved.append((w - pace * (0.2 * jnp.exp(c.rate) * v + shrink), v))
        return [w for w, _ in moved], [v for _, v in moved], queue

    first, last = StepCoefficients(*plan[0].T), StepCoefficients(*plan[-1].T)
    starts = [
        layer.weights + share * (layer.origin - layer.weights)
        for layer, share in zip(layers, jax.nn.sigmoid(2 * first.reset - 3), strict=True)
    ]
    queue = _Queue.of(_error(model, teacher, rows.y), rows.weight, size, keys[1])
    ends = jax.lax.fori_loop(0, steps, step, (starts, [0 * w for w in starts], queue))[0]
    sizes = np.array([layer.weights.size for layer in layers])
    spread, cover = (
        start.diagonal**-0.25 * jnp.repeat(levels, sizes)
        for levels in (1e-3 * jnp.exp(last.spread), 0.2 * jnp.exp(last.cover))
    )
    return DescentResult(_joined(ends), spread, cover, fixed + spent + steps * size)


def _plan(
    parameters: Parameters, start: DescentStart, steps: int, whole: Array
) -> Float[Array, "step layer output"]:
    """Runs the small network for each step and layer. `whole` says that a class is erased."""
    # How hard a whole class was to fit says nothing of whether its rows were memorised.
    features = jnp.where(whole & (np.arange(4) >= 2), 0, start.features)
    time, count = np.linspace(0, 1, steps)[:, None], len(start.layers)
    diagonal = np.array([layer.bases is None for layer in start.layers])
    inputs = [
        *features,
        *(np.cos(np.pi * k * time) for k in (1, 2, 3)),
        np.exp(-10 * time),
        np.exp(10 * (time - 1)),
        np.arange(count) == 0,
        np.arange(count) == count - 1,
        diagonal,
        1.0,
    ]
    stacked = jnp.stack([jnp.broadcast_to(jnp.float32(x), (steps, count)) for x in inputs], -1)
    outputs = as_function(parameters)(stacked.reshape(-1, _N_INPUTS))
    plan = StepCoefficients(*5 * jnp.tanh(outputs.T / 5).reshape(_N_OUTPUTS, steps, count))
    # Training does not find its way from editing W_l to leaving it, so memorised rows start there.
    memorised = 4 * jax.nn.sigmoid(4 * (features[-1] - 1))
    plan = plan._replace(reset=plan.reset + memorised, distillation=plan.distillation - memorised)
    # A diagonal understates the curvature. Full steps on it diverge, and then teach nothing.
    plan = plan._replace(radius=plan.radius - np.float32(3.5) * diagonal)
    # Predictions that leave out an erased class already hold its gradient.
    return jnp.stack(plan._replace(negative_gradient=plan.negative_gradient - 2 * whole), -1)


def _candidates(rows: Rows, most: int, count: Scalar, key: jax.Array) -> Rows:
    """Up to `count` rows from a random place on, in an array of at most `most`."""
    n = len(rows.y)
    if n > most:
        rows = rows.take((jax.random.randint(key, (), 0, n) + np.arange(most)) % n)
    return rows._replace(weight=rows.weight * (jnp.cumsum(rows.weight > 0) <= count))


def _error(model: NeuralClassifier, logits: Logits, y: PerRow) -> jax.Array:
    return jax.nn.sigmoid(-model.margins_of(logits, y))


def _joined(parts: Sequence[Matrix]) -> Vector:
    return jnp.concatenate([part.ravel() for part in parts])


def _distilled(c: StepCoefficients) -> Scalar:
    """The share of a row's target that is W_l's prediction, and not its label."""
    return jax.nn.sigmoid(2 + 2 * c.distillation)


def _kept_slopes(c: StepCoefficients, logits: Logits, teacher: Logits, own: Array) -> Logits:
    """The cross-entropy's slope in the logits. `own` marks each row's label."""
    taught = jax.nn.softmax(logits) - jax.nn.softmax(teacher * jnp.exp(0.1 * c.sharpen))
    labelled = jax.nn.softmax(logits + 0.5 * c.smooth * own) - own
    return labelled + _distilled(c) * (taught - labelled)


def _erased_slopes(c: StepCoefficients, logits: Logits, learned: Logits, own: Array) -> Logits:
    """The slope of three pushes on an erased row's margin.

    One acts while the row is still fitted, one grows with its error at W_l, and one is constant.
    They act on the margin because a row that is fitted well has no gradient in its loss.
    """
    now, before = ((own * jax.nn.softmax(z)).sum(1, keepdims=True) for z in (logits, learned))
    push = 0.5 * (c.ascent * now * (1.1 - now) + c.memory * (1 - before) + 0.05 * c.margin)
    return _distilled(c) * push * (own - jax.nn.softmax(logits, where=~own))
