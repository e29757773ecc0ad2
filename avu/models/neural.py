"""A Flax module with the cross-entropy loss, as a `Model` over one flat vector of weights."""

import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.flatten_util import ravel_pytree
from jaxtyping import Bool, Float

from avu.core.arrays import Array, Code, Design, PerRow, Scalar, Vector
from avu.core.errors import InputError
from avu.core.rows import Rows
from avu.models.model import Model, total_loss

# Chosen by hand. A wider dense layer keeps only its diagonal, since its factors would be too large.
_MAX_FACTOR = 2048
Logits: TypeAlias = Float[Array, "*stack n k"]


@dataclass(frozen=True)
class NeuralClassifier(Model):
    """A neural network that gives each row's logits, with the cross-entropy for its loss.

    A layer is known by the position of its first weight in the flat vector W.

    Attributes:
        factory: `factory(n_inputs, n_labels, rngs)` builds an NNX module from flat rows to logits.
        n_inputs: The width of a row.
        n_labels: The number of classes.
    """

    factory: Callable[..., nnx.Module]
    n_inputs: int
    n_labels: int

    name, target = "network", "classes"

    def n_parameters(self, n_columns: int) -> int:
        return self.spans[-1].stop

    def initial(self, seed: Code) -> Vector:
        """Gives W_0, the weights that the module is built with from this seed."""
        return ravel_pytree(nnx.state(self._build(seed), nnx.Param))[0]

    def logits(self, weights: Vector, x: Design, key: jax.Array | None = None) -> Logits:
        """Runs the network on a batch of rows. Dropout acts only if there is a `key`."""
        return self._module(weights, key)(x)

    def losses(self, parameters: Vector, rows: Rows, key: jax.Array | None = None) -> PerRow:
        return self.losses_of(self.logits(parameters, rows.x, key), rows.y)

    def mean_loss(self, weights: Vector, rows: Rows) -> Scalar:
        """Gives the weighted mean of the rows' losses."""
        return total_loss(self, rows, weights) / rows.n_rows

    def one_hot(self, y: PerRow, dtype: Any = bool) -> Float[jax.Array, "n k"]:
        """Marks each row's own class."""
        return jax.nn.one_hot(y.astype(int), self.n_labels, dtype=dtype)

    def losses_of(self, logits: Logits, y: PerRow) -> Float[Array, "*stack n"]:
        """Gives the cross-entropy, log sum_k exp(z_k) - z_y, for logits z and labels y."""
        return jax.nn.logsumexp(logits, -1) - (logits * self.one_hot(y)).sum(-1)

    def errors_of(self, logits: Logits, y: PerRow) -> Bool[Array, "*stack n"]:
        """Marks the rows whose likeliest class is not their own, or whose logits hold a NaN."""
        return (logits.argmax(-1) != y) | jnp.isnan(logits).any(-1)

    def margins_of(self, logits: Logits, y: PerRow) -> Float[Array, "*stack n"]:
        """Gives log(p / (1 - p)) for each row's own label, which a membership attack reads."""
        own = self.one_hot(y)
        return (logits * own).sum(-1) - jax.nn.logsumexp(logits, -1, where=~own)

    def curvature_roots(self, logits: Logits) -> Float[Array, "k n k"]:
        """Factorises the Hessian of each row's loss in its logits.

            diag(p) - p p' = sum_k r_k r_k',    r_k = sqrt(p_k) (e_k - p),    p = softmax(logits).

        Args:
            logits: One line for each row.

        Returns:
            The vector r_k for each class k and each row.
        """
        eye = jnp.eye(self.n_labels, dtype=logits.dtype)[:, None]
        p = jax.nn.softmax(logits)
        return jnp.sqrt(p.T)[:, :, None] * (eye - p)

    def perturbed(
        self, weights: Vector, x: Design, shifts: Mapping[int, Design]
    ) -> tuple[Logits, dict[int, list[Design]]]:
        """Runs the network with a shift added to the outputs of its linear layers.

        The gradient in a shift is then the gradient in that layer's outputs, row by row.

        Args:
            weights, x: As for `logits`.
            shifts: For any of the linear layers.

        Returns:
            The logits, and each linear layer's inputs from every time that it was called. A layer
            with a bias has a first input of 1, because Flax keeps a bias before its kernel.
        """
        module, calls = self._module(weights), dict[int, list[Design]]()

        def product(start: int, bias: bool, inputs: Design, *rest: Any, **options: Any) -> Design:
            ones = jnp.ones((*inputs.shape[:-1], int(bias)), inputs.dtype)
            calls.setdefault(start, []).append(jnp.concatenate([ones, inputs], -1))
            return jax.lax.dot_general(inputs, *rest, **options) + shifts.get(start, 0.0)

        for path, layer in nnx.iter_modules(module):
            if isinstance(layer, nnx.Linear) and (span := dict(self._layers).get(path)):
                # A subclass may have further weights, and then they are not one matrix.
                size = (layer.in_features + layer.use_bias) * layer.out_features
                if span.stop - span.start == size:
                    layer.dot_general = functools.partial(product, span.start, layer.use_bias)
        return module(x), calls

    @functools.cached_property
    def dense(self) -> dict[int, int]:
        """The number of outputs of each linear layer that sees each row once, and is not too wide.

        Reading it runs the module on shapes alone, and raises an `InputError` if it is unusable.
        """
        sizes = (self.n_parameters(self.n_inputs),), (3, self.n_inputs)
        shapes = [jax.ShapeDtypeStruct(size, np.float32) for size in sizes]
        try:
            logits, calls = jax.eval_shape(self.perturbed, *shapes, {})
        except Exception as error:  # the user's own code can raise anything
            raise InputError(f"the module failed on a batch of rows: {error}") from error
        if logits.shape != (3, self.n_labels):
            raise InputError(
                f"for 3 rows the module gives shape {logits.shape}, not (3, {self.n_labels})"
            )
        layers = {}
        for span in self.spans:
            if len(inputs := calls.get(span.start, [])) == 1 and inputs[0].shape[:-1] == (3,):
                n_outputs = (span.stop - span.start) // inputs[0].shape[1]
                if max(inputs[0].shape[1] - 1, n_outputs) <= _MAX_FACTOR:
                    layers[span.start] = n_outputs
        return layers

    @property
    def spans(self) -> list[slice]:
        """Where each layer's weights lie in W."""
        return [span for _, span in self._layers]

    def _build(self, seed: Code) -> nnx.Module:
        return self.factory(self.n_inputs, self.n_labels, nnx.Rngs(jax.random.key(seed)))

    @functools.cached_property
    def _abstract(self) -> tuple[Any, Any, Any]:
        """The module's graph, and the shapes of its weights and of its random streams."""
        try:
            module = nnx.eval_shape(lambda: self._build(0))
            structure, *parts = nnx.split(module, nnx.Param, nnx.RngState, ...)
            weights, streams, rest = parts
        except InputError:
            raise
        except Exception as error:  # the user's own code can raise anything
            raise InputError(
                f"the module must be NNX, built as Module(n_inputs, n_classes, rngs): {error}"
            ) from error
        for path, _ in nnx.to_flat_state(rest):
            raise InputError(
                f"the module keeps state in {'.'.join(map(str, path))}, as batch norm does; "
                "no scrub would erase that, so use layer or group norm"
            )
        return structure, nnx.to_pure_dict(weights), nnx.to_pure_dict(streams)

    @functools.cached_property
    def _layers(self) -> list[tuple[tuple[Any, ...], slice]]:
        layers, end, leaves = [], 0, jax.tree.leaves_with_path(self._abstract[1])
        for keys, own in itertools.groupby(leaves, lambda pair: pair[0][:-1]):
            start, end = end, end + sum(leaf.size for _, leaf in own)
            layers.append((tuple(key.key for key in keys), slice(start, end)))
        return layers

    def _module(self, weights: Vector, key: jax.Array | None = None) -> Any:
        structure, shapes, streams = self._abstract
        unravel: Any = ravel_pytree(jax.tree.map(lambda leaf: np.zeros(leaf.shape), shapes))[1]
        parts, layout = jax.tree.flatten(streams)
        fresh = [
            jax.random.fold_in(jax.random.key(0) if key is None else key, i)
            if jnp.issubdtype(part.dtype, jax.dtypes.prng_key)
            else jnp.zeros(part.shape, part.dtype)
            for i, part in enumerate(parts)
        ]
        module = nnx.merge(structure, unravel(weights), jax.tree.unflatten(layout, fresh))
        if key is None:
            module.eval()
        return module
