"""A deliberately wrong method, which a two-sided audit must catch."""

from dataclasses import dataclass

import jax

from avu.models.base import Model
from avu.statistics.expansion import Request
from avu.statistics.statistic import Statistic
from avu.unlearners.base import Update
from avu.unlearners.influence import Influence
from avu.values.precision import Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OverEager(Influence):
    """Subtracts the rows five times. It keeps the old covariance, so its result always exists."""

    name = "over_eager"

    def update(self, model: Model, draw: Array, statistic: Statistic, request: Request) -> Update:
        rows = request.rows._replace(weight=5 * request.rows.weight)
        return super().update(model, draw, statistic, request._replace(rows=rows))
