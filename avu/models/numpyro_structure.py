"""Finds a program's groups: the parameters on which only the rows with one code depend."""

from dataclasses import replace

import jax
import numpy as np
from jaxtyping import Bool, Integer

from avu.core.arrays import Array, Vector, Vectors
from avu.core.compilation import compiled
from avu.core.rows import Rows
from avu.models.conditionals import Hierarchy
from avu.models.family import POINTS, energy_slopes
from avu.models.groups import Groups
from avu.models.numpyro_program import Program, nearby
from avu.models.numpyro_tracing import Argument, Layout
from avu.tables.table import MAX_PARAMETERS

# Chosen by hand: the most parameters of one group, and how often the codes are dealt out afresh,
# which shows a parameter that its own group's rows happen to multiply by zero.
_MAX_OWN, _DEALS = 8, 4


def with_groups(model: Program, rows: Rows, preferred: str | None = None) -> Program:
    """Looks for a column of codes that splits the parameters into shared ones and groups.

    Args:
        model: The program.
        rows: Its encoded rows.
        preferred: The argument to group by, if that works. Otherwise the one whose groups hold the
            most parameters is chosen.

    Returns:
        The program with the groups in its layout, or as it was if there are none.
    """
    found = {}
    for part in model.layout.arguments:
        if part.kind in ("code", "whole") and part.start < model.layout.width - 1:
            found[part.name] = _grouped_by(model, rows, part)
    options = {name: option for name, option in found.items() if option}
    best = max(options.values(), key=lambda option: np.size(option.layout.own), default=model)
    return options.get(str(preferred), best)


def hierarchy_of(model: Program, rows: Rows) -> Hierarchy:
    """Assigns each row and each term of the prior to its group, in a model with groups."""
    assert model.groups
    terms = _groups_of_terms(model, model.groups)
    assert terms is not None
    return Hierarchy(model.groups, model.group_of(rows), terms)


def whole_span(layout: Layout) -> tuple[int, int] | None:
    """Gives the first code, and the number of codes, that the groups' sites have room for.

    It is None unless each of a group's parameters moves along one axis of its site, by one place
    for each code, and those axes agree.
    """
    ends, found = np.cumsum([latent.size for latent in layout.latents]), set[tuple[int, int]]()
    for positions in np.array(layout.own).T:
        site = np.atleast_1d(ends.searchsorted(positions, "right"))
        if np.ptp(site):
            return None
        latent = layout.latents[site[0]]
        index = np.array(np.unravel_index(positions - ends[site] + latent.size, latent.free_shape))
        moving = np.flatnonzero(np.ptp(index, axis=1))
        if len(moving) != 1 or (np.diff(index[moving]) != 1).any():
            return None
        found.add((layout.grouping[1] - int(index[moving[0], 0]), latent.free_shape[moving[0]]))
    return found.pop() if len(found) == 1 else None


def read_by_level(model: Program, levels: Argument, first: int = 0) -> Bool[np.ndarray, "k d"]:
    """Finds the parameters on which a synthetic row's likelihood depends, for each level.

    Args:
        model: The program.
        levels: The argument whose codes or indicators are tried in turn.
        first: The first code to try.

    Returns:
        A mask, shaped (level, parameter).
    """
    layout = model.layout
    cells = np.repeat(np.array(layout.synthetic_row()), levels.size, axis=0)
    for other in layout.arguments:
        if other.kind in ("real", "matrix") and other.stop < layout.width:
            cells[:, other.start : other.stop] = 0.7  # so that neither x nor 1 - x is zero
    if levels.kind == "level":
        cells[:, levels.start : levels.stop] = np.eye(levels.size)
    else:
        cells[:, levels.start] = first + np.arange(levels.size)
    return np.asarray(_read(model.ungrouped, nearby(layout.centre, 0), cells))


def _grouped_by(model: Program, rows: Rows, part: Argument) -> Program | None:
    """Groups by one argument, over every code that the function has room for if possible."""
    if part.kind == "code":
        return _grouped_over(model, rows, part, 0, part.size)
    codes = rows.x[:, part.start]
    span = int(codes.min()), int(np.ptp(codes)) + 1
    grouped = _grouped_over(model, rows, part, *span)
    if grouped and (wider := whole_span(grouped.layout)) and wider != span:
        return _grouped_over(model, rows, part, *wider) or grouped
    return grouped


def _grouped_over(
    model: Program, rows: Rows, part: Argument, first: int, count: int
) -> Program | None:
    """Groups the parameters by `count` codes from `first`, or gives None if that fails.

    The gradient is linear in the rows' weights. So weighting the rows by their codes multiplies a
    parameter's slope by a whole number exactly if only the rows of that one code depend on it.
    """
    codes, rng, n = rows.x[:, part.start], np.random.default_rng(0), len(rows.y)
    if not 2 <= count <= min(MAX_PARAMETERS, model.size):
        return None
    points = np.tile(nearby(model.layout.centre, 4), (POINTS, 1))

    def slope(x: Array, weight: Array) -> np.ndarray:
        dealt = rows._replace(x=x, weight=weight).padded()
        return np.asarray(energy_slopes(model, None, dealt, points)[1][0])

    of_prior, owners = slope(rows.x, np.zeros(n)), []
    for deal in range(1 + _DEALS):
        x, weight = np.array(rows.x), rng.uniform(0.5, 1.5, n)
        x[:, part.start] = first + rng.permutation(max(n, count))[:n] % count if deal else codes
        plain = slope(x, weight) - of_prior
        by_code = slope(x, weight * (x[:, part.start] - first + 1)) - of_prior
        with np.errstate(all="ignore"):
            owners.append(np.ma.array(by_code / plain - 1, mask=plain == 0))
    ratios = np.ma.array(owners)
    owner = np.rint(ratios.mean(0))
    local = (np.abs(ratios - owner).max(0) < 1e-4).filled(False)
    sizes = np.bincount(owner[local].astype(int).clip(0), minlength=count)
    if not (0 < sizes[0] <= _MAX_OWN and (sizes == sizes[0]).all() and not local.all()):
        return None
    own = np.flatnonzero(local)[np.argsort(owner[local], kind="stable")].reshape(count, -1)
    layout = model.layout._replace(grouping=(part.start, first), own=(*map(tuple, own.tolist()),))
    grouped = replace(model, layout=layout)
    return None if _groups_of_terms(model, Groups.of(own, len(local))) is None else grouped


def _groups_of_terms(model: Program, groups: Groups) -> Integer[np.ndarray, " term"] | None:
    """Gives the group of each term of the prior, or None if a term joins two groups.

    A term that involves no group gets the number of groups. Moving the parameters of half the
    groups at a time reveals one bit of each term's group.
    """
    k, point = len(groups.own), nearby(model.layout.centre, 5)
    bits = (np.arange(k) >> np.arange((k - 1).bit_length())[:, None] & 1).astype(bool)
    halves = np.concatenate([np.zeros((1, k), bool), bits, ~bits])
    points = np.tile(point, (len(halves), 1))
    points[:, groups.own] += halves[:, :, None] * nearby(0 * point, 6)[groups.own]
    unmoved, *moved = np.asarray(prior_terms_at(model.ungrouped, points))
    ones, zeros = np.split(np.abs(moved - unmoved) > 1e-14 * np.abs(unmoved), 2)
    if (ones & zeros).any():
        return None
    return np.where((ones | zeros).any(0), 2 ** np.arange(len(bits)) @ ones, k)


@compiled(0)
def prior_terms_at(model: Program, points: Vectors) -> Array:
    """Gives the terms of the log prior at each of the points, shaped (point, term)."""
    return jax.vmap(lambda point: model.trace(point).prior_terms())(points)


@compiled(0)
def _read(model: Program, point: Vector, cells: Array) -> Bool[Array, "n d"]:
    slopes = jax.jacrev(lambda at, row: model.trace(at, row[None]).channels())
    return (jax.vmap(slopes, (None, 0))(point, cells) != 0).any(1)
