"""The contract that every unlearner meets."""

import abc
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import jax.numpy as jnp

from avu.errors import InputError
from avu.models.base import Higher, Model
from avu.statistics.expansion import Request
from avu.statistics.sketch import OpenSketch
from avu.statistics.statistic import Statistic, holds_mean, rung_height
from avu.values.compilation import compiled
from avu.values.gaussian import Gaussian, transport
from avu.values.precision import Array
from avu.values.status import Status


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
    statistic: Statistic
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
    def update(self, model: Model, draw: Array, statistic: Statistic, request: Request) -> Update:
        """The method itself, as a traceable function."""

    @compiled(1)
    def unlearn(
        self, model: Model, draw: Array, statistic: Statistic, request: Request
    ) -> Unlearned:
        return self.apply(model, draw, statistic, request)

    def apply(self, model: Model, draw: Array, statistic: Statistic, request: Request) -> Unlearned:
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
