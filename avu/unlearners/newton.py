"""The Newton-step baseline."""

from dataclasses import dataclass

import jax

from avu.models.base import Model
from avu.statistics.expansion import Request, expand
from avu.statistics.statistic import Statistic
from avu.unlearners.base import Unlearner, Update
from avu.values.precision import Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Newton(Unlearner):
    """P = Lambda - sum_e H_i and m <- m + P^-1 sum_e g_i. Exact for a quadratic loss."""

    name = "newton"

    def update(self, model: Model, draw: Array, statistic: Statistic, request: Request) -> Update:
        expansion = expand(model, draw, statistic, request)
        return Update(expansion.gaussian(expansion.newton_step), expansion.higher)
