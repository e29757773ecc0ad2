"""The baseline that forgets nothing."""

from dataclasses import dataclass

import jax

from avu.models.base import Model
from avu.statistics.expansion import Request, expand
from avu.statistics.statistic import Statistic
from avu.unlearners.base import Unlearner, Update
from avu.values.gaussian import Gaussian
from avu.values.precision import Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Unchanged(Unlearner):
    """Returns the learned model as it is."""

    name = "none"

    def update(self, model: Model, draw: Array, statistic: Statistic, request: Request) -> Update:
        expansion = expand(model, draw, statistic, request)
        return Update(Gaussian(expansion.origin, expansion.old_precision), expansion.higher)
