"""The contract that every unlearner meets, the closed forms, and a user's own rule."""

import abc
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from avu.core.arrays import Array, Status
from avu.core.gaussian import Gaussian, transport
from avu.errors import InputError
from avu.models.model import Higher, Model, total_loss
from avu.runtime.compilation import compiled
from avu.runtime.user_code import Held
from avu.unlearners.expansion import Request, cubic_step, expand
from avu.unlearners.sketch import OpenSketch
from avu.unlearners.state import State, holds_mean, rung_height


class Update(NamedTuple):
    """What a method computes. It gives `higher` if it can carry T(D) to the new posterior."""

    posterior: Gaussian
    higher: Higher | OpenSketch | None = None
    log_kl_estimate: Array = None
    converged: Array = True


class Unlearned(NamedTuple):
    """The unlearned distribution, W_l moved to it, and T(D) for the next request."""

    posterior: Gaussian
    draw: Array
    statistic: State
    log_kl_estimate: Array
    status: Array


@dataclass(frozen=True)
class Unlearner(abc.ABC):
    """A mechanism P(W | W_l, T(D), D_e) (Jose and Simeone 2021, Definition 2.1).

    A subclass is a frozen dataclass, registered as a pytree, that gives `update`.
    """

    name: ClassVar[str]

    @property
    def needs(self) -> str:
        """The lowest rung of T(D) that the method can work from."""
        return "none"

    def moves_draws(self, rung: str) -> bool:
        """Whether the output is a deterministic map of W_l, not a fresh draw from a Gaussian."""
        return not holds_mean(rung)

    @abc.abstractmethod
    def update(self, model: Model, draw: Array, statistic: State, request: Request) -> Update:
        """The method itself, as a traceable function."""

    @compiled(1)
    def unlearn(self, model: Model, draw: Array, statistic: State, request: Request) -> Unlearned:
        return self.apply(model, draw, statistic, request)

    def apply(self, model: Model, draw: Array, statistic: State, request: Request) -> Unlearned:
        """`unlearn`, for use under `jit`, `vmap` and `grad`."""
        if rung_height(statistic.rung) < rung_height(self.needs):
            raise InputError(
                f"method {self.name!r} needs the {self.needs!r} statistic, not {statistic.rung!r}"
            )
        update = self.update(model, draw, statistic, request)
        posterior = update.posterior
        renewed = replace(
            statistic,
            n_rows=statistic.n_rows - request.rows.weight.sum(),
            prior=request.prior,
            precision=posterior.precision,
            mean=posterior.mean,
            higher=update.higher and update.higher.settled(posterior),
        ).lowered(statistic.rung)
        moved = posterior.mean
        if holds_mean(statistic.rung):
            moved = transport(statistic.posterior, posterior, draw)
        finite = jnp.isfinite(moved.sum() + posterior.log_normaliser)
        if update.higher is not None:  # a NaN anywhere in T reaches this
            finite &= jnp.isfinite(update.higher.along(moved) + update.higher.fourth_trace).all()
        status = jnp.where(update.converged, Status.OK, Status.NOT_CONVERGED)
        status = jnp.where(finite, status, Status.NOT_FINITE)
        return Unlearned(posterior, moved, renewed, update.log_kl_estimate, status)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Unchanged(Unlearner):
    """Returns the learned model as it is."""

    name = "none"

    def update(self, model: Model, draw: Array, statistic: State, request: Request) -> Update:
        expansion = expand(model, draw, statistic, request)
        return Update(Gaussian(expansion.origin, expansion.old_precision), expansion.higher)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Influence(Unlearner):
    """m <- m + Lambda^-1 sum_e g_i, with the old covariance (Koh and Liang 2017)."""

    name = "influence"

    def update(self, model: Model, draw: Array, statistic: State, request: Request) -> Update:
        expansion = expand(model, draw, statistic, request)
        shift = expansion.old_covariance @ expansion.pull
        return Update(Gaussian(expansion.origin + shift, expansion.old_precision), expansion.higher)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Newton(Unlearner):
    """P = Lambda - sum_e H_i and m <- m + P^-1 sum_e g_i. Exact for a quadratic loss."""

    name = "newton"

    def update(self, model: Model, draw: Array, statistic: State, request: Request) -> Update:
        expansion = expand(model, draw, statistic, request)
        return Update(expansion.gaussian(expansion.newton_step), expansion.higher)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Cubic(Unlearner):
    """The closed-form cubic step, which is also where the untrained network starts."""

    name = "cubic"

    @property
    def needs(self) -> str:
        return "cubic"

    def update(self, model: Model, draw: Array, statistic: State, request: Request) -> Update:
        expansion = expand(model, draw, statistic, request)
        return Update(expansion.gaussian(*cubic_step(expansion)), expansion.higher)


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

    def update(self, model: Model, draw: Array, statistic: State, request: Request) -> Update:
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
