"""The base class of unlearners for a dense Gaussian posterior, and the closed-form methods."""

import abc
from typing import Any, NamedTuple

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
    """The result of a method's `update`.

    Attributes:
        posterior: The unlearned Gaussian.
        higher: The retained rows' third derivative. With None, the new state stores none.
        log_kl_guess: A network's own prediction of the log of its KL to a refit.
        converged: False if an iterative method failed, or importance weights were unreliable.
        expansion: The Taylor series that the method worked from. A method gives it if the terms
            that the series leaves out are a guide to its error.
        distribution: A NumPyro distribution, if that is what the method returned. `posterior` is
            then only the best closed form, from which a later request would start.
    """

    posterior: Gaussian
    higher: OpenDerivative | None = None
    log_kl_guess: Scalar | None = None
    converged: Flag = True
    expansion: Expansion | None = None
    distribution: Any = None


class GaussianUnlearner(Unlearner[Family]):
    """An unlearner for a dense Gaussian posterior that runs as one compiled call.

    A subclass defines `update`. It has no estimate of its own error, which a `Policy` adds.
    """

    @abc.abstractmethod
    def update(self, model: Family, state: State, request: Request) -> Update:
        """Computes the unlearned Gaussian. It must be traceable by JAX.

        The arguments are those of `Unlearner.unlearn`.
        """

    @compiled(1)
    def unlearn(self, model: Family, state: State, request: Request) -> tuple[State, Info]:
        """Runs `update`, and builds the state that the next request starts from.

        A stored draw W_l is moved by the affine map from the old Gaussian to the new one. If T(D)
        holds no mean, the new mean becomes W_l. The new state stores no more of T(D) than the old
        one did, and its error estimate is infinite.

        Raises:
            InputError: If the state stores less of T(D) than the method `needs`.
        """
        if rung_height(state.rung) < rung_height(self.needs):
            raise InputError(
                f"method {self.name!r} needs the {self.needs!r} statistic, not {state.rung!r}"
            )
        q, higher, log_kl_guess, converged, expansion, own = self.update(model, state, request)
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
        if own is not None:
            finite &= ~jnp.isnan(own.log_prob(q.mean))
        remainder = remainder_of(expansion) if expansion and holds_mean(state.rung) else None
        info = Info(q, converged, finite, log_kl_guess=log_kl_guess, remainder=remainder)
        return renewed.lowered(state.rung), info._replace(distribution=own)


class Unchanged(GaussianUnlearner):
    """The baseline that keeps the old mean and precision."""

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
        posterior = expansion.gaussian(expansion.newton_step)
        return Update(posterior, expansion.higher, expansion=expansion)


class Cubic(GaussianUnlearner):
    """Corrects the Newton step with the stored third derivative, by `cubic_step`.

    The structured network gives the same result before it is trained.
    """

    name = "cubic"
    needs = "cubic"

    def update(self, model: Family, state: State, request: Request) -> Update:
        expansion = expand(model, state, request)
        posterior = expansion.gaussian(*cubic_step(expansion))
        return Update(posterior, expansion.higher, expansion=expansion)
