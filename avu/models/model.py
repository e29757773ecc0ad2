"""The contract that every model meets, and the densities that follow from it."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float

from avu.core.arrays import Array, PerDraw, PerRow, Scalar, Vector, Vectors
from avu.core.compilation import compiled
from avu.core.rows import Rows


@dataclass(frozen=True)
class Model(abc.ABC):
    """A loss for each row, a log prior, and the number of parameters.

    The loss is the negative log likelihood. That is all that the engine asks of a model, and a
    neural network gives no more. A model whose posterior can be a Gaussian also has `Expectations`,
    and one that is fitted to a table also has a `Coding`. Instances are static under `jit`.
    """

    name: ClassVar[str]

    @abc.abstractmethod
    def n_parameters(self, n_columns: int) -> int:
        """Gives the length of the parameter vector, for rows with so many columns."""

    @abc.abstractmethod
    def losses(self, parameters: Vector, rows: Rows) -> PerRow:
        """Gives -log p(row | parameters) for each row, without the row's weight."""

    def log_prior(self, prior: Any, parameters: Vector) -> Scalar:
        """Gives log p(parameters). Unless a model has a prior of its own, it is that of `prior`."""
        return prior.log_density(parameters)


def total_loss(model: Model, rows: Rows, parameters: Vector) -> Scalar:
    """Gives -log p(rows | W), which is the sum of the rows' losses times their weights.

    Args:
        model: The model.
        rows: Rows of weight zero may hold anything.
        parameters: W.

    Returns:
        The loss, in nats.
    """
    return rows.weight @ jnp.where(rows.weight != 0, model.losses(parameters, rows), 0.0)


@compiled(0)
def loss_and_gradient(model: Model, parameters: Vector, rows: Rows) -> tuple[Scalar, Vector]:
    """Gives `total_loss` and its gradient in the parameters."""
    return jax.value_and_grad(total_loss, 2)(model, rows, parameters)


def log_joint(model: Model, prior: Any, rows: Rows, parameters: Vector) -> Scalar:
    """Gives log p(W, rows) = log p(W) + log p(rows | W), the unnormalised posterior density.

    Args:
        model, rows, parameters: As for `total_loss`.
        prior: What the model's `log_prior` takes.

    Returns:
        The log density.
    """
    return model.log_prior(prior, parameters) - total_loss(model, rows, parameters)


@compiled(0)
def total_losses(model: Model, rows: Rows, draws: Vectors) -> PerDraw:
    """Gives `total_loss` at each draw of the parameters."""
    return _each_draw(partial(total_loss, model, rows), rows, draws)


@compiled(0)
def log_joints(model: Model, prior: Any, rows: Rows, draws: Vectors) -> PerDraw:
    """Gives `log_joint` at each draw of the parameters."""
    return _each_draw(partial(log_joint, model, prior, rows), rows, draws)


@compiled(0)
def log_joint_gradients(model: Model, prior: Any, rows: Rows, draws: Vectors) -> Vectors:
    """Gives the gradient of `log_joint` at each draw of the parameters."""
    return _each_draw(jax.grad(partial(log_joint, model, prior, rows)), rows, draws)


def _each_draw(function: Callable[[Vector], Array], rows: Rows, draws: Vectors) -> Array:
    # Pairs of a draw and a row at a time: chosen by hand, to keep the temporaries small.
    return jax.lax.map(function, draws, batch_size=max(1, 2**18 // len(rows.y)))


@compiled(0)
def row_losses(model: Model, rows: Rows, draws: Vectors) -> Float[Array, "draw n"]:
    """Gives -log p(row | W) for each draw of W and each row."""
    return jax.vmap(lambda draw: model.losses(draw, rows))(draws)


@compiled(0)
def parameters_read(model: Model, rows: Rows, point: Vector) -> Bool[Array, "n d"]:
    """Finds the parameters that each row's loss depends on, from its gradient at a random point."""
    slopes = jax.vmap(lambda row: jax.grad(total_loss, 2)(model, row, point))
    return (slopes(rows.each(lambda part: part[:, None])) != 0) & (rows.weight != 0)[:, None]
