"""Finds which quantity a NumPyro function's likelihood is a density of.

Its `obs=` may be any expression, such as the log of the target. Two models' predictive densities
can be compared only if they are of the same quantity.
"""

import hashlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from avu.core.arrays import Array, PerRow, Vector
from avu.core.compilation import compiled
from avu.core.rows import ABSENT, Rows
from avu.crossval.result import TARGET, Scored
from avu.models.numpyro_program import Program, nearby
from avu.models.numpyro_tracing import Cells, is_censored, layers_of


class _Site(NamedTuple):
    """An observed site on each row. `slope` is that of its value along the target."""

    value: Float[Array, "n m"]
    slope: Float[Array, "n m"]
    log_probability: PerRow
    discrete: Array
    # Whether it is a plain density: neither scaled nor censored.
    plain: Array


def scored_by(model: Program, rows: Rows, point: Vector) -> Scored:
    """Finds what the observed sites score, and the change of variables back to the target.

    If a site observes v = f(y) for a monotone f, then log p(y) = log p(v) + log |f'(y)|. A discrete
    site may observe any relabelling of y. Any other value is a quantity of its own.

    Args:
        model: The function.
        rows: The whole table.
        point: Parameters at which the likelihood is finite.

    Returns:
        The quantity, which is `TARGET` or else a hash of the other observed values, and the log
        |f'(y)| to add to each row's log density.
    """
    sites = jax.device_get(_sites(model.ungrouped, point, rows.cells))
    moved = jax.device_get(_sites(model.ungrouped, nearby(point, 0), rows.cells))
    factors = [site.log_probability for site in sites.values() if not site.value.size]
    jacobians, others = np.zeros(len(rows.y)), list[bytes]()
    for name, site in sites.items():
        if not site.value.size:
            continue
        fixed = np.allclose(site.slope, moved[name].slope, equal_nan=True)
        gained = _log_jacobians(site, rows.y) if fixed else None
        if gained is not None and gained.any():
            if factors and np.allclose(sum(factors), gained):  # the function adds it itself
                continue
            if factors or model.layout.temperature != 1 or not site.plain.all():
                gained = None
        if gained is None:
            others.append(np.nan_to_num(site.value).astype("<f4").tobytes())
        else:
            jacobians += gained
    if not others:
        return Scored(TARGET, jacobians)
    n_of_target = len(sites) - len(factors) - len(others)
    digest = hashlib.sha256(b"".join([str(n_of_target).encode(), *sorted(others)]))
    return Scored(digest.hexdigest(), jacobians)


def _log_jacobians(site: _Site, y: PerRow) -> PerRow | None:
    """Returns each row's log |f'(y)|, or None unless the site's value is one to one with y."""
    if site.value.shape[1] != 1:
        return None
    seen = (site.log_probability != 0) & (y != ABSENT)
    value, slope, jacobians = site.value[seen, 0], site.slope[seen, 0], np.zeros(len(y))
    if (value == y[seen]).all():
        return jacobians
    if site.discrete.all():
        counts = {len(np.unique(part, axis=0)) for part in (value, y[seen], np.c_[value, y[seen]])}
        return jacobians if len(counts) == 1 else None
    if not (np.isfinite(slope).all() and ((slope > 0).all() or (slope < 0).all())):
        return None
    jacobians[seen] = np.log(np.abs(slope))
    return jacobians


@compiled(0)
def _sites(model: Program, point: Vector, cells: Cells) -> dict[str, _Site]:
    def of(row: jax.Array) -> dict[str, _Site]:
        def values(y: Array) -> tuple[dict[str, jax.Array], dict[str, Any]]:
            trace, found, facts = model.trace(point, row.at[-1].set(y)[None]), {}, {}
            for name in trace.observed:
                site = trace.sites[name]
                found[name] = jnp.ravel(jnp.asarray(site["value"], float))
                plain = site["scale"] is None and not any(map(is_censored, layers_of(site["fn"])))
                discrete = bool(found[name].size) and site["fn"].is_discrete
                facts[name] = trace.log_probability(name).sum(), *map(jnp.array, (discrete, plain))
            return found, facts

        found, slopes, facts = jax.jvp(values, (row[-1],), (jnp.ones(()),), has_aux=True)
        return {name: _Site(found[name], slopes[name], *facts[name]) for name in found}

    return jax.vmap(of)(jnp.asarray(cells))
