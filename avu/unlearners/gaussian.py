"""Unlearners for a Gaussian with a dense precision: what they share, and the closed forms."""

import abc
from typing import NamedTuple

import jax
import jax.numpy as jnp

from avu.core.arrays import Flag, Scalar
from avu.core.compilation import compiled
from avu.core.errors import InputError
from avu.core.gaussian import Gaussian, transport
from avu.models.family import Family
from avu.statistics.state import OpenDerivative, State, holds_mean, rung_height
from avu.unlearners.expansion import Expansion, cubic_step, expand
from avu.unlearners.remainder import remainder_of
from avu.unlearners.unlearner import Info, Request, Unlearner


class Update(NamedTuple):
    """What a method computes. It gives `higher` if it can carry T(D) to the new posterior.

    It gives its `expansion` if the estimate of the error can start from its result.
    """

    posterior: Gaussian
    higher: OpenDerivative | None = None
    log_kl_guess: Scalar | None = None
    converged: Flag = True
    expansion: Expansion | None = None


class GaussianUnlearner(Unlearner[Family]):
    """An unlearner that is one compiled call. A subclass gives `update`.

    It has no estimate of its own error. A `Policy` adds that.
    """

    @abc.abstractmethod
    def update(self, model: Family, state: State, request: Request) -> Update:
        """Computes the unlearned Gaussian, as a traceable function."""

    @compiled(1)
    def unlearn(self, model: Family, state: State, request: Request) -> tuple[State, Info]:
        """Runs `update`, moves W_l to its result, and renews T(D) for the next request."""
        if rung_height(state.rung) < rung_height(self.needs):
            raise InputError(
                f"method {self.name!r} needs the {self.needs!r} statistic, not {state.rung!r}"
            )
        q, higher, log_kl_guess, converged, expansion = self.update(model, state, request)
        draw = None if holds_mean(state.rung) else q.mean
        if holds_mean(state.rung) and state.draw is not None:
            draw = transport(state.posterior, q, state.draw)
        renewed = state.at(q).after(
            request.rows,
            prior=request.prior,
            higher=higher.settled(q) if higher else None,
            draw=draw,
            summary=state.summary_without(request.rows),
            accumulated=jax.tree.map(lambda part: jnp.full_like(part, jnp.inf), state.accumulated),
        )
        finite = jnp.isfinite(q.mean.sum() + q.log_normaliser) & (renewed.n_rows >= 0)
        if higher is not None:  # a NaN anywhere in T reaches this
            finite &= jnp.isfinite(higher.along(q.mean) + higher.fourth_trace).all()
        remainder = remainder_of(expansion) if expansion and holds_mean(state.rung) else None
        info = Info(q, converged, finite, log_kl_guess=log_kl_guess, remainder=remainder)
        return renewed.lowered(state.rung), info


class Unchanged(GaussianUnlearner):
    """Returns the learned model as it is."""

    name = "none"

    def update(self, model: Family, state: State, request: Request) -> Update:
        expansion = expand(model, state, request)
        return Update(Gaussian(expansion.origin, expansion.old_precision), expansion.higher)


class Influence(GaussianUnlearner):
    """Moves the mean by S g, with the old covariance S and the erased rows' gradient g.

    References:
        Koh and Liang (2017), Understanding black-box predictions via influence functions.
    """

    name = "influence"

    def update(self, model: Family, state: State, request: Request) -> Update:
        expansion = expand(model, state, request)
        shift = expansion.old_covariance @ expansion.negative_gradient
        return Update(Gaussian(expansion.origin + shift, expansion.old_precision), expansion.higher)


class Newton(GaussianUnlearner):
    """Takes the erased rows' Hessian out of the precision P, and moves the mean by P^-1 g.

    That is exact for a quadratic loss.
    """

    name = "newton"

    def update(self, model: Family, state: State, request: Request) -> Update:
        expansion = expand(model, state, request)
        return Update(
            expansion.gaussian(expansion.newton_step), expansion.higher, expansion=expansion
        )


class Cubic(GaussianUnlearner):
    """The closed-form cubic step, which is also where the untrained network starts."""

    name = "cubic"

    @property
    def needs(self) -> str:
        return "cubic"

    def update(self, model: Family, state: State, request: Request) -> Update:
        expansion = expand(model, state, request)
        return Update(
            expansion.gaussian(*cubic_step(expansion)), expansion.higher, expansion=expansion
        )
