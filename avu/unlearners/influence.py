"""The influence-function baseline."""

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
class Influence(Unlearner):
    """m <- m + Lambda^-1 sum_e g_i, with the old covariance (Koh and Liang 2017)."""

    name = "influence"

    def update(self, model: Model, draw: Array, statistic: Statistic, request: Request) -> Update:
        expansion = expand(model, draw, statistic, request)
        shift = expansion.old_covariance @ expansion.pull
        return Update(Gaussian(expansion.origin + shift, expansion.old_precision), expansion.higher)
