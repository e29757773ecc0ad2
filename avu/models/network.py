"""A user's own Flax module with its loss, and the same with its frozen variables as a `Model`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from avu.core.arrays import Array, PerRow, Vector
from avu.core.errors import InputError
from avu.core.rows import Rows
from avu.models.model import Model
from avu.models.network_targets import Targets

Loss = Callable[[Any, Any], PerRow]
# A variable's place in a module, as the names of the attributes that lead to it.
Place = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Network:
    """A Flax NNX module with a loss for each row. `functional.network` explains its fields."""

    module: Any
    loss: Loss
    prior_scale: float
    trainable: Any

    def __post_init__(self) -> None:
        from flax import nnx  # slow to import

        if not (isinstance(self.module, nnx.Module) and callable(self.module)):
            raise InputError(
                f"the module must be a flax.nnx.Module with a __call__, not a "
                f"{type(self.module).__name__}; flax.nnx.bridge can wrap a Linen module"
            )
        if not callable(self.loss):
            raise InputError("loss must be a function of the outputs and the targets")
        chosen = nnx.state(self.module, self.trainable)
        if not (weights := _by_place(nnx.filter_state(chosen, nnx.Param))):
            raise InputError("trainable selects no nnx.Param, so there is nothing to unlearn")
        owners = {place[:-1] for place in weights}
        whole = len(weights) == len(_by_place(nnx.state(self.module, nnx.Param)))
        for place in _by_place(nnx.state(self.module, nnx.BatchStat)):
            if whole or place[:-1] in owners:
                raise InputError(
                    f"{'.'.join(place)} is a batch statistic of the rows, which no step erases; "
                    "use layer or group norm, or leave that layer out of trainable if its "
                    "statistics came from other rows"
                )


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class BoundNetwork(Model):
    """A module's trainable weights as one flat vector, beside all that is frozen. It is a pytree.

    Attributes:
        frozen: Each of the module's variables in order, with None for a trainable one.
        graph, variables: The module's graph, and the tree that its variables have.
        loss: The user's.
        shapes: The shape and the type of each trainable variable.
        given, returned: The tree of the user's `params`, and which variable each of its leaves is.
        n_frozen: How many weights are frozen.
        vocabulary: The rows of its largest `nnx.Embed`, or 0 if it has none.
    """

    frozen: list[Array | None]
    graph: Any = field(metadata={"static": True})
    variables: Any = field(metadata={"static": True})
    loss: Loss = field(metadata={"static": True})
    shapes: tuple[tuple[tuple[int, ...], Any], ...] = field(metadata={"static": True})
    given: Any = field(metadata={"static": True})
    returned: tuple[int, ...] = field(metadata={"static": True})
    n_frozen: int = field(metadata={"static": True})
    vocabulary: int = field(metadata={"static": True})

    name = "network"

    @classmethod
    def of(cls, network: Network, params: Any) -> tuple[Self, Vector]:
        """Binds a module to parameters.

        Args:
            network: Its module gives whatever `params` does not.
            params: A state of the module, or the same as dictionaries. It holds at least every
                trainable weight.

        Returns:
            The model, and the trainable weights as one vector in at least single precision.

        Raises:
            InputError: If `params` lacks a trainable weight, or has one that is not the module's.
        """
        from flax import nnx

        if isinstance(params, nnx.Module):
            raise InputError("params must be the module's state: nnx.state(module, nnx.Param)")
        module = nnx.clone(network.module)
        module.eval()
        graph, state = nnx.split(module)
        own, given = _by_place(state), _by_place(params)
        trainable = _by_place(nnx.state(module, nnx.All(network.trainable, nnx.Param)))
        for place, leaf in given.items():
            if place not in own or np.shape(leaf) != own[place].shape:
                raise InputError(
                    f"the module has no {'.'.join(place)} of the shape {np.shape(leaf)}"
                )
        if lacking := trainable.keys() - given.keys():
            raise InputError(f"params lacks the trainable weight {'.'.join(min(lacking))}")
        values, places = own | given, list(own)
        weights = [jnp.asarray(values[place]) for place in places if place in trainable]
        every_weight = sum(leaf.size for leaf in jax.tree.leaves(nnx.state(module, nnx.Param)))
        embeddings = (each for _, each in nnx.iter_modules(module) if isinstance(each, nnx.Embed))
        model = cls(
            frozen=[None if place in trainable else values[place] for place in places],
            graph=graph,
            variables=jax.tree.structure(state),
            loss=network.loss,
            shapes=tuple((leaf.shape, leaf.dtype) for leaf in weights),
            given=jax.tree.structure(params),
            returned=tuple(map(places.index, given)),
            n_frozen=every_weight - sum(leaf.size for leaf in weights),
            vocabulary=max((each.num_embeddings for each in embeddings), default=0),
        )
        return model, flat(weights)

    def n_parameters(self, n_columns: int) -> int:
        return sum(math.prod(shape) for shape, _ in self.shapes)

    def parts(self, parameters: Vector) -> list[jax.Array]:
        """Cuts the flat vector into the trainable variables."""
        ends = np.cumsum([math.prod(shape) for shape, _ in self.shapes])
        pieces = jnp.split(jnp.asarray(parameters), ends[:-1])
        return [piece.reshape(shape) for piece, (shape, _) in zip(pieces, self.shapes, strict=True)]

    def outputs(self, parts: Sequence[Array], x: Array) -> jax.Array:
        """Runs the module on a batch, without dropout."""
        from flax import nnx

        return nnx.merge(self.graph, jax.tree.unflatten(self.variables, self._filled(parts)))(x)

    def losses(self, parameters: Vector, rows: Rows) -> PerRow:
        return self.row_losses(self.outputs(self.parts(parameters), rows.x), rows.y)

    def row_losses(self, outputs: Array, y: Array) -> PerRow:
        """Gives the user's loss. One with an entry for each output is summed over the outputs."""
        return self.loss(outputs, y).reshape(len(y), -1).sum(1)

    def targets(self, parameters: Vector, rows: Rows) -> Targets:
        """Tries the module and the loss on a batch, and finds the form of its targets.

        Raises:
            InputError: If either fails, or does not give one entry for each row.
        """
        n = len(rows.y)
        try:
            outputs = jax.eval_shape(
                lambda w, x: self.outputs(self.parts(w), x), parameters, rows.x
            )
            losses = jax.eval_shape(self.loss, outputs, rows.y)
        except Exception as error:  # the user's own code can raise anything
            raise InputError(f"the module or the loss failed on a batch: {error}") from error
        if getattr(outputs, "shape", ())[:1] != (n,):
            raise InputError("the module must return one array, with an entry for each row")
        if getattr(losses, "shape", None) not in ((n,), outputs.shape):
            raise InputError(
                f"for {n} rows the loss has the shape {np.shape(losses)}; it must give one number "
                "for each row, so leave out any mean, and give outputs and targets the same shape"
            )
        high = np.full(outputs.shape, 30, np.float32)
        slopes = jax.grad(lambda at: self.loss(at, rows.y).sum())(high)
        return Targets.of(outputs.shape[1:], rows.y, np.asarray(slopes))

    def params(self, parameters: Vector) -> Any:
        """Gives the weights in the user's own structure, with the frozen ones as they were."""
        values = self._filled(self.parts(parameters))
        return jax.tree.unflatten(self.given, [values[i] for i in self.returned])

    def _filled(self, parts: Sequence[Array]) -> list[Any]:
        typed = (part.astype(kind) for part, (_, kind) in zip(parts, self.shapes, strict=True))
        return [next(typed) if leaf is None else leaf for leaf in self.frozen]


def flat(parts: Sequence[Array]) -> Vector:
    """Joins arrays into one vector, in at least single precision."""
    dtype = jnp.result_type(jnp.float32, *parts)
    return jnp.concatenate([jnp.ravel(part).astype(dtype) for part in parts])


def _by_place(tree: Any) -> dict[Place, Any]:
    """Names the leaves of an NNX state, or of its dictionaries, alike."""
    found = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        keys = (getattr(step, "key", getattr(step, "idx", None)) for step in path)
        found[tuple(str(key) for key in keys if key is not None)] = leaf
    return found
