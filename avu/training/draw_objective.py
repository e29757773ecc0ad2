"""The loss of a map of exact draws: the marginal KL, equation (4) of Jose and Simeone (2021)."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from avu.models.base import Model
from avu.models.densities import log_joint
from avu.network.mlp import Parameters, as_function
from avu.tasks.sampler import Task
from avu.training.clipping import clip_backwards
from avu.training.eubo import Scores, whole_table
from avu.unlearners.base import Unlearner
from avu.unlearners.draw_map import DrawMap, with_log_determinant
from avu.values.compilation import compiled
from avu.values.precision import Array

_KL_FLOOR, _GRADIENT_LIMIT = 1e-8, 3.0


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DrawObjective:
    """With w = p(f(W), D_r) det f'(W) / p(W, D) at draws W of the exact posterior,

        EUBO = -mean log w    and    (4) = log mean w - mean log w.

    The first term of (4) is the constant -log p(D_e|D_r). Estimating it from the same draws
    cancels most of their noise. The loss is the logarithm of (4), so that easy tasks count too.
    `gaussian` gives the affine part, and is not trained here.
    """

    gaussian: Unlearner

    @compiled(1)
    def gradient(
        self, model: Model, parameters: Parameters, tasks: Task
    ) -> tuple[Parameters, Scores]:
        return _gradient(model, self.gaussian, parameters, tasks)


class _ClippedMap(DrawMap):
    def network(self) -> Callable[[Array], Array]:
        assert self.parameters is not None
        network = as_function(self.parameters)
        return lambda invariants: clip_backwards(network(invariants), _GRADIENT_LIMIT)


def _gradient(
    model: Model, gaussian: Unlearner, parameters: Parameters, tasks: Task
) -> tuple[Parameters, Scores]:
    def scores_of(parameters: Parameters, task: Task) -> Scores:
        old, request = task.statistic, jax.tree.map(lambda part: part[0], task.requests)
        new = gaussian.apply(model, old.mean, old, request).statistic
        move, whole = _ClippedMap(parameters).function(model, old, new, request), whole_table(task)

        def log_weight(draw: Array) -> Array:
            moved, log_det = with_log_determinant(move, draw)
            after = log_joint(model, request.prior, task.retained, moved)
            return after + log_det - log_joint(model, old.prior, whole, draw)

        log_weights = jax.vmap(log_weight)(task.draws)
        centred = log_weights - log_weights.mean()
        return Scores(-log_weights.mean(), jnp.log1p(jnp.expm1(centred).mean()))

    def total(parameters: Parameters) -> tuple[Array, Scores]:
        scores = jax.vmap(scores_of, (None, 0))(parameters, tasks)
        return jnp.log(scores.kl_estimate + _KL_FLOOR).sum(), scores

    return jax.grad(total, has_aux=True)(parameters)
