"""How a NumPyro model's outcomes depend on one column, found from rows that are made up."""

import jax
import jax.numpy as jnp
import numpy as np

from avu.core.arrays import Matrix, Vector
from avu.core.compilation import compiled
from avu.core.rows import Rows
from avu.models.numpyro_program import Program

# How many values of a discrete target are tried at most, from zero upwards.
_OUTCOMES = 16


def outcome_slopes(
    model: Program, parameters: Vector, row: Vector, step: Vector, target: tuple[float, float]
) -> tuple[Vector, Matrix]:
    """Gives the change in each outcome's log probability over a step, less the first outcome's.

    The normaliser cancels in that difference. So in an exponential family it is linear in the
    coefficients, wherever the function has put them, and is the same for every row.

    Args:
        model: The program.
        parameters: Its flat parameters.
        row: The features of a row that the function can run on.
        step: What is added to them.
        target: The mean and standard deviation of the target, which say what outcomes to try.

    Returns:
        The change for each outcome, and its gradient in the parameters. Both are zero for an
        outcome that the model cannot have.
    """
    values, gradients = jax.device_get(_changes(model.ungrouped, parameters, row, step, *target))
    possible = np.isfinite(values) & np.isfinite(gradients).all(1)
    first = possible.argmax()
    values, gradients = (np.where(possible, part.T, 0).T for part in (values, gradients))
    return possible * (values - values[first]), possible[:, None] * (gradients - gradients[first])


@compiled(0)
def _changes(
    model: Program, parameters: Vector, row: Vector, step: Vector, mean: float, sd: float
) -> tuple[Vector, Matrix]:
    outcomes = jnp.array([mean, mean + sd])
    if all(model.discrete_sites()):
        outcomes = jnp.arange(_OUTCOMES).clip(max=jnp.floor(mean + 3 * sd).clip(1))

    def change(at: Vector, y: jax.Array) -> jax.Array:
        rows = Rows(jnp.stack([row, row + step]), jnp.full(2, y), jnp.zeros(2), jnp.ones(2))
        return -jnp.diff(model.losses(at, rows))[0]

    return jax.vmap(jax.value_and_grad(change), (None, 0))(parameters, outcomes)
