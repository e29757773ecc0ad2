"""Densities of rows, at many parameter draws at once."""

import jax
import jax.numpy as jnp

from avu.models.base import Model
from avu.values.compilation import compiled
from avu.values.gaussian import Gaussian
from avu.values.precision import Array
from avu.values.rows import Rows


def total_loss(model: Model, rows: Rows, parameters: Array) -> Array:
    """-log p(rows | W)."""
    return rows.weight @ jnp.where(rows.weight != 0, model.losses(parameters, rows), 0.0)


@compiled(0)
def total_losses(model: Model, rows: Rows, draws: Array) -> Array:
    return jax.lax.map(lambda draw: total_loss(model, rows, draw), draws, batch_size=_batch(rows))


def log_joint(model: Model, prior: Gaussian, rows: Rows, parameters: Array) -> Array:
    """log p(W, rows): the posterior density, before it is normalised."""
    return model.log_prior(prior, parameters) - total_loss(model, rows, parameters)


@compiled(0)
def log_joints(model: Model, prior: Gaussian, rows: Rows, draws: Array) -> Array:
    return jax.lax.map(
        lambda draw: log_joint(model, prior, rows, draw), draws, batch_size=_batch(rows)
    )


@compiled(0)
def log_joint_gradients(model: Model, prior: Gaussian, rows: Rows, draws: Array) -> Array:
    gradient = jax.grad(lambda draw: log_joint(model, prior, rows, draw))
    return jax.lax.map(gradient, draws, batch_size=_batch(rows))


@compiled(0)
def row_losses(model: Model, rows: Rows, draws: Array) -> Array:
    """-log p(row | W), shaped (draw, row)."""
    return jax.vmap(lambda draw: model.losses(draw, rows))(draws)


@compiled(0)
def expected_total_loss(model: Model, q: Gaussian, rows: Rows) -> Array:
    """-E_q log p(rows | W)."""
    return model.moments(q.mean, q.covariance, rows).value


def _batch(rows: Rows) -> int:
    return max(1, 2**18 // len(rows.y))
