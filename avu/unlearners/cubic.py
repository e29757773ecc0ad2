"""The third-order baseline."""

from dataclasses import dataclass

import jax

from avu.models.base import Model
from avu.statistics.cubic_step import cubic_step
from avu.statistics.expansion import Request, expand
from avu.statistics.statistic import Statistic
from avu.unlearners.base import Unlearner, Update
from avu.values.precision import Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Cubic(Unlearner):
    """The closed-form cubic step, which is also where the untrained network starts."""

    name = "cubic"

    @property
    def needs(self) -> str:
        return "cubic"

    def update(self, model: Model, draw: Array, statistic: Statistic, request: Request) -> Update:
        expansion = expand(model, draw, statistic, request)
        return Update(expansion.gaussian(*cubic_step(expansion)), expansion.higher)
