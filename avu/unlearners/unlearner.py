"""The contract that every unlearner meets, and the closed forms."""

import abc
from dataclasses import replace
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from avu.core.arrays import Code, Flag, Scalar, status_of
from avu.core.compilation import compiled
from avu.core.errors import InputError
from avu.core.gaussian import Gaussian, transport
from avu.models.family import Family
from avu.statistics.state import OpenDerivative, State, holds_mean, rung_height
from avu.unlearners.expansion import Expansion, Request, cubic_step, expand
from avu.unlearners.remainder import Remainder, remainder_of


class Update(NamedTuple):
    """What a method computes. It gives `higher` if it can carry T(D) to the new posterior.

    It gives its `expansion` if the estimate of the error can start from its result.
    """

    posterior: Gaussian
    higher: OpenDerivative | None = None
    log_kl_guess: Scalar | None = None
    converged: Flag = True
    expansion: Expansion | None = None


class Info(NamedTuple):
    """How a request went, as a pytree.

    Attributes:
        posterior: The unlearned Gaussian. The new state holds it too, unless T(D) has no mean.
        converged, finite: What `status` sums up.
        kl_estimate: An upper estimate, not a bound, of the KL in nats to a refit, for all requests
            since the fit. It is infinite after a failure, and where there is no estimate.
        step_kl_estimate: The same for this request alone.
        fallback: 0 if the method asked for served the request, and otherwise a code for why not.
        log_kl_guess: A network's own guess at its error, before calibration, or None.
        remainder: The sizes of what the closed form's series leaves out, or None.
    """

    posterior: Gaussian
    converged: Flag
    finite: Flag
    kl_estimate: Scalar | float = jnp.inf
    step_kl_estimate: Scalar | float = jnp.inf
    fallback: Code = 0
    log_kl_guess: Scalar | None = None
    remainder: Remainder | None = None

    @property
    def status(self) -> Code:
        """A `Status`. Unless it is 0, the new state must not be used."""
        return status_of(self.converged, self.finite)


class Unlearner(abc.ABC, struct.PyTreeNode):
    """A mechanism P(W | W_l, T(D), D_e) (Jose and Simeone 2021, Definition 2.1).

    A subclass, which is a frozen dataclass and a pytree, gives `update`. It is never
    given the retained rows. It has no estimate of its own error: a `Policy` adds that.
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
    def update(self, model: Family, state: State, request: Request) -> Update:
        """The method itself, as a traceable function."""

    @compiled(1)
    def unlearn(self, model: Family, state: State, request: Request) -> tuple[State, Info]:
        """The update, with W_l moved to it and T(D) renewed for the next request."""
        if rung_height(state.rung) < rung_height(self.needs):
            raise InputError(
                f"method {self.name!r} needs the {self.needs!r} statistic, not {state.rung!r}"
            )
        q, higher, log_kl_guess, converged, expansion = self.update(model, state, request)
        draw = None if holds_mean(state.rung) else q.mean
        if holds_mean(state.rung) and state.draw is not None:
            draw = transport(state.posterior, q, state.draw)
        renewed = replace(
            state,
            n_rows=state.n_rows - request.rows.n_rows,
            prior=request.prior,
            precision=q.precision,
            mean=q.mean,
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


class Unchanged(Unlearner):
    """Returns the learned model as it is."""

    name = "none"

    def update(self, model: Family, state: State, request: Request) -> Update:
        expansion = expand(model, state, request)
        return Update(Gaussian(expansion.origin, expansion.old_precision), expansion.higher)


class Influence(Unlearner):
    """m <- m + Lambda^-1 sum_e g_i, with the old covariance (Koh and Liang 2017)."""

    name = "influence"

    def update(self, model: Family, state: State, request: Request) -> Update:
        expansion = expand(model, state, request)
        shift = expansion.old_covariance @ expansion.pull
        return Update(Gaussian(expansion.origin + shift, expansion.old_precision), expansion.higher)


class Newton(Unlearner):
    """P = Lambda - sum_e H_i and m <- m + P^-1 sum_e g_i. Exact for a quadratic loss."""

    name = "newton"

    def update(self, model: Family, state: State, request: Request) -> Update:
        expansion = expand(model, state, request)
        return Update(
            expansion.gaussian(expansion.newton_step), expansion.higher, expansion=expansion
        )


class Cubic(Unlearner):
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
