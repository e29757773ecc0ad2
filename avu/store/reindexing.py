"""Reorders or drops the parameters of a NumPyro model's posterior and statistic."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from avu.core.arrays import Matrix, Positions, Vector, selected
from avu.core.compilation import compiled
from avu.core.gaussian import Gaussian, compiled_kl
from avu.models.expectations import DenseThirdOrder, Moments
from avu.models.family import Family
from avu.models.groups import Arrow, GroupedThird
from avu.models.numpyro_program import nearby
from avu.statistics.state import MAX_CUBIC_PARAMETERS, State
from avu.store.preprocessor import Preprocessor
from avu.store.snapshot import Snapshot

# To the fixed point under a new prior. Chosen by hand.
_STEPS = 8


def reindexed(snapshot: Snapshot, prep: Preprocessor, sources: Positions) -> Snapshot:
    """Carries a model over to a preprocessor that has the same density for the parameters kept.

    With P the precision, k the parameters that stay and g those that go, the new precision is the
    Schur complement

        P_kk - P_kg P_gg^-1 P_gk.

    Args:
        snapshot: The model. No row may depend on the parameters that go, which are integrated out.
        prep: The new preprocessor.
        sources: The position of each of its parameters among the old ones.

    Returns:
        The model under `prep`.
    """
    old = snapshot.state
    gone = np.setdiff1d(np.arange(len(old.mean)), sources)
    coupling = old.precision[np.ix_(gone, sources)]
    lost = coupling.T @ np.linalg.solve(old.precision[np.ix_(gone, gone)], coupling)
    precision = selected(old.precision, sources) - (lost + lost.T) / 2
    higher = old.higher and _higher(old.higher, prep, sources, len(old.mean))
    new = old.at(Gaussian(old.mean[sources], precision), prior=prep.prior, higher=higher)
    if old.draws is not None:
        new = replace(new, draws=old.draws[..., sources])
    elif len(gone) and _prior_changes(snapshot.preprocessor, prep, sources):
        new = _settled(snapshot, prep.model, new, sources)
    return replace(snapshot, preprocessor=prep, state=new)


def _higher(higher: Any, prep: Preprocessor, sources: Positions, size: int) -> Any:
    """Gives the third derivatives of the new parameters, in the form that `prep` keeps."""
    if isinstance(higher, DenseThirdOrder):
        return higher.select(sources)
    fourth = selected(higher.fourth_trace, sources)

    def along(positions: Positions) -> Matrix:
        return selected(higher.along(np.isin(np.arange(size), sources[positions]) * 1.0), sources)

    if not (groups := prep.program and prep.program.sparse):
        if len(sources) > MAX_CUBIC_PARAMETERS:
            return None
        return DenseThirdOrder(np.stack(list(map(along, np.arange(len(sources))[:, None]))), fourth)
    # No term joins two groups, so one direction serves the same parameter of them all.
    slices = [groups.arrow(along(axis)) for axis in (*groups.shared[:, None], *groups.own.T)]
    shared, own = (np.stack(parts, -1) for parts in zip(*slices, strict=True))
    third = Arrow(shared[..., : len(groups.shared)], own)
    return GroupedThird(groups, third, groups.arrow(fourth))


def _prior_changes(old: Preprocessor, new: Preprocessor, sources: Positions) -> bool:
    """Tests whether the prior of the parameters that go depends on any that stay."""
    assert old.program and new.program
    point = nearby(old.prior.mean, 9)[None]
    before = np.asarray(old.program.prior_slopes(point)[1])[:, sources]
    return not np.allclose(before, new.program.prior_slopes(point[:, sources])[1], 1e-9, 1e-12)


def _settled(snapshot: Snapshot, model: Family, marginal: State, sources: Positions) -> State:
    """Moves a marginal Gaussian to the one that a fit of the smaller model would reach.

    An effect whose scale is a parameter makes a funnel, which narrows the variational Gaussian even
    if no row depends on that effect. So the rows' loss is held as a quadratic, and the fixed point
    is solved again under the new prior. The KL of the whole move is added to the estimated error.
    """
    old, q = snapshot.state, marginal.posterior
    slope, curvature = jax.device_get(_of_prior(snapshot.preprocessor.model, old.posterior))
    slope, curvature = -slope[sources], selected(old.precision - curvature, sources)
    for _ in range(_STEPS):
        gradient, hessian = jax.device_get(_of_prior(model, q))
        gradient = gradient + slope + curvature @ (q.mean - marginal.mean)
        hessian = hessian + curvature
        q = Gaussian(q.mean - np.linalg.solve(hessian, gradient), (hessian + hessian.T) / 2)
    error = float(np.nan_to_num(compiled_kl(q, marginal.posterior), nan=np.inf))
    q = q if np.isfinite(error) else marginal.posterior
    assert old.accumulated is not None
    accumulated = old.accumulated.plus(max(error, 0.0))
    return marginal.at(q, accumulated=accumulated)


@compiled(0)
def _of_prior(model: Family, q: Gaussian) -> tuple[Vector, Matrix]:
    """Gives the gradient and the Hessian of -log p(W), averaged over q."""
    nothing = Moments(jnp.zeros(()), jnp.zeros_like(q.mean), jnp.zeros_like(q.precision))
    rest, part = model.with_penalty(nothing, q.mean, q.covariance), model.prior(0, 1.0).dense()
    return rest.gradient + part.precision @ (q.mean - part.mean), rest.hessian + part.precision
