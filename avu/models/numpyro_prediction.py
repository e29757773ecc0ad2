"""Predictions of a NumPyro model, including those for a group that it has not seen."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool
from numpyro.distributions import (
    CategoricalLogits,
    CategoricalProbs,
    Distribution,
    ExpandedDistribution,
    MaskedDistribution,
)

from avu.core.arrays import Array, Vector, Vectors
from avu.core.compilation import compiled
from avu.core.errors import InputError
from avu.core.rows import Rows
from avu.models import numpyro_tracing as tracing
from avu.models.numpyro_program import Program
from avu.models.numpyro_structure import read_by_level
from avu.models.numpyro_tracing import Argument, cells_of

# Rows predicted at a time, chosen by hand: each holds a mean and an outcome for every draw.
_PIECE = 512
_PREDICTED = ("mean", "lower", "upper", "outcome_lower", "outcome_upper")
Unseen = Mapping[Argument, Bool[np.ndarray, " n"]]


def with_stand_ins(model: Program, rows: Rows) -> tuple[Rows, Unseen]:
    """Replaces each unknown level or group by the first one, so that the function can run.

    Returns:
        The rows, and for each argument that had unknown values, a mask of the rows that had them.
    """
    x, unseen = np.array(rows.x), dict[Any, Any]()
    for part in model.layout.arguments:
        if part.kind == "level":
            unseen[part] = ~x[:, part.start : part.stop].any(1)
            x[:, part.start] += unseen[part]
        elif part.kind == "code" or model.layout.grouping[:1] == (part.start,):
            first, count = (0, part.size) if part.kind == "code" else model.layout.spans[part.start]
            unseen[part] = (x[:, part.start] < first) | (x[:, part.start] >= first + count)
            x[unseen[part], part.start] = first
    return rows._replace(x=x), {part: mask for part, mask in unseen.items() if mask.any()}


def predict_sites(
    model: Program, draws: Vectors, rows: Rows, unseen: Unseen, level: float
) -> dict[str, Array]:
    """Predicts each observed site for each row, from draws of the parameters.

    Args:
        model: The program.
        draws: Draws of its unconstrained parameters.
        rows, unseen: What `with_stand_ins` gave. An unseen group's effects are drawn from their
            prior, given the other parameters.
        level: The probability inside each central interval.

    Returns:
        The columns `mean`, `lower` and `upper` for the site's mean, and `outcome_lower` and
        `outcome_upper` for a new observation. With several sites, each name starts with "site:".

    Raises:
        InputError: If a site cannot be sampled or has no mean, or an unseen level has no parameters
            of its own to draw.
    """
    tails = [(1 - level) / 2, (1 + level) / 2]
    columns: dict[str, Any] = defaultdict(lambda: np.empty(len(rows.y)))
    cases = np.column_stack([np.zeros(len(rows.y), bool), *unseen.values()])
    for case in np.unique(cases, axis=0) if len(cases) else [[False]]:
        unknown = [part for part, new in zip(unseen, case[1:], strict=False) if new]
        fresh = _effects_of(model, unknown)
        chosen = np.flatnonzero((cases == case).all(1))
        for some in np.split(chosen, range(_PIECE, len(chosen), _PIECE)):
            try:
                sites = _means_and_outcomes(model.ungrouped, rows.take(some).padded(), draws, fresh)
            except (NotImplementedError, TypeError) as error:
                raise InputError(
                    "predict needs observed sites that can be sampled, with one value for each row"
                ) from error
            for site, (means, outcomes) in jax.device_get(sites).items():
                of_mean = np.quantile(means, tails, axis=0)
                of_outcome = np.quantile(outcomes, tails, axis=0, method="inverted_cdf")
                parts = means.mean(0), *of_mean, *of_outcome
                for name, part in zip(_PREDICTED, parts, strict=True):
                    columns[f"{site}:{name}" if len(sites) > 1 else name][some] = part[: len(some)]
    return dict(columns)


def _effects_of(model: Program, parts: list[Argument]) -> dict[str, Array]:
    """Marks, by site, the parameters that only rows with these columns' first code depend on."""
    mask = np.zeros(model.size, bool)
    for part in parts:
        levels = part if part.kind == "level" else part._replace(stop=part.start + 2)
        start = 0 if part.kind in ("code", "level") else model.layout.grouping[1]
        reads = read_by_level(model, levels, start)
        first, second = reads[0], reads[1:2].any(0)
        if not (first & ~second).any():
            raise InputError(
                f"{part.name!r} has a level that the model does not, and the function gives a "
                "level no parameters of its own, so there is no prior to predict it from"
            )
        mask |= first & ~second
    return {name: part for name, part in model.layout.split(mask).items() if part.any()}


@compiled(0)
def _means_and_outcomes(
    model: Program, rows: Rows, draws: Vectors, fresh: dict[str, Array]
) -> dict[str, list[Array]]:
    cells, layout = cells_of(rows), model.layout

    def of(draw: Vector, keys: jax.Array) -> dict[str, list[Array]]:
        trace = model.run(None, layout.split(draw), fresh=(fresh, keys[0]))
        sites = tracing.simulate(model.code, layout, cells, keys[1], trace.values(trace.free))
        pairs = {name: [_mean(sites[name]), sites[name]["value"]] for name in trace.observed}
        return jax.tree.map(lambda part: jnp.reshape(part, len(cells)).astype(float), pairs)

    return jax.vmap(of)(draws, jax.random.split(jax.random.key(0), (len(draws), 2)))


def _mean(site: tracing.Site) -> Array:
    """Gives a site's mean. That of a categorical, where NumPyro gives NaN, is of its codes.

    A censored site is predicted as NumPyro samples it, which is before any censoring.
    """
    plain, shape = site["fn"], site["fn"].batch_shape
    wrappers = ExpandedDistribution, MaskedDistribution
    while isinstance(plain, wrappers) or tracing.is_censored(plain):
        censored, plain = tracing.is_censored(plain), plain.base_dist
        if censored:  # it has given its base's parameters more axes than the base's own shape has
            plain = copy.copy(plain)
            Distribution.__init__(plain, shape, plain.event_shape, validate_args=False)
    if not isinstance(plain, CategoricalLogits | CategoricalProbs):
        try:
            return jnp.broadcast_to(plain.mean, shape + plain.event_shape)
        except NotImplementedError as error:
            raise InputError(
                f"predict needs the mean of the site {site['name']!r}, and NumPyro has none for a "
                f"{type(plain).__name__}; give a subclass of it a `mean`, or simulate outcomes "
                "from the draws of to_arviz()"
            ) from error
    probabilities = jnp.asarray(plain.probs)
    return jnp.broadcast_to(probabilities @ np.arange(probabilities.shape[-1]), shape)
