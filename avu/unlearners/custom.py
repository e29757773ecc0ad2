"""A user's own unlearner."""

import abc
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

import jax

from avu.errors import InputError
from avu.models.base import Model
from avu.models.densities import total_loss
from avu.statistics.expansion import Request, expand
from avu.statistics.statistic import Statistic
from avu.unlearners.base import Unlearner, Update
from avu.values.gaussian import Gaussian
from avu.values.precision import Array
from avu.values.user_code import Held


@dataclass(frozen=True)
class Erasure:
    """What an update rule is given, as JAX arrays in the fit's own coordinates.

    `gradient` and `hessian` are of what the request takes away: the erased rows' loss, averaged
    over the posterior, and any change of prior. `loss(w)` is -log p(erased rows | w).
    """

    mean: Array
    precision: Array
    gradient: Array
    hessian: Array
    n_rows: Array
    n_erased: Array
    loss: Callable[[Array], Array]


class UpdateRule(abc.ABC):
    """Subclass this for an unlearner of your own, and give it a `name`."""

    name: ClassVar[str]

    @abc.abstractmethod
    def update(self, erasure: Erasure) -> tuple[Array, Array]:
        """The unlearned mean and precision. It runs under `jax.jit`."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CustomUnlearner(Unlearner):
    rule: Held[UpdateRule] = field(metadata={"static": True})

    @classmethod
    def of(cls, rule: UpdateRule) -> "CustomUnlearner":
        name = getattr(rule, "name", None)
        if not (isinstance(name, str) and name.isidentifier()):
            raise InputError(
                f"{type(rule).__name__} needs a name of letters, digits and underscores"
            )
        return cls(Held.of(rule))

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"custom:{self.rule.value.name}"

    @property
    def needs(self) -> str:
        return "gaussian"

    def update(self, model: Model, draw: Array, statistic: Statistic, request: Request) -> Update:
        expansion = expand(model, draw, statistic, request)
        erasure = Erasure(
            *statistic.posterior,
            gradient=expansion.pull,
            hessian=statistic.precision - expansion.precision,
            n_rows=statistic.n_rows,
            n_erased=expansion.n_erased,
            loss=lambda parameters: total_loss(model, request.rows, parameters),
        )
        result, size = self.rule.value.update(erasure), statistic.mean.size
        if [getattr(part, "shape", None) for part in result] != [(size,), (size, size)]:
            raise InputError(f"the update of {self.name} must return a mean and a precision")
        return Update(Gaussian(result[0], (result[1] + result[1].T) / 2), expansion.higher)
