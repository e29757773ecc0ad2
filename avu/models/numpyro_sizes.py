"""Sizes that a function takes from a column of codes, as `len(np.unique(group))` does.

The function runs on one traced row, so NumPy is shown a stand-in for the column: each code once.
A layout's `ranges` describe the stand-ins, and a file stores them. So they must decide nothing but
sizes, and hold no more of the column than the sizes do.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from avu.core.arrays import Vector
from avu.core.compilation import compiled
from avu.core.errors import InputError
from avu.core.rows import Rows
from avu.models.numpyro_program import Program, nearby
from avu.models.numpyro_survey import survey
from avu.models.numpyro_tracing import Cells, Latent, Layout

# A column, its least and greatest code, and its number of codes.
Range = tuple[int, ...]
# Codes that start at 0 or 1 do so by convention, which says nothing of any row.
USUAL_FIRST = 1
_ONLY_SIZES = (
    "In NumPy or Python, a column of codes may give only the size of a latent site, as in "
    "len(np.unique(group)). Write a median, a maximum or a scale as a constant, and let "
    "--categorical number the groups"
)


def ranges_in(layout: Layout, rows: Rows) -> tuple[Range, ...]:
    """Gives the range of each column of codes: whole numbers from near zero, with few unused."""
    cells, found = rows.cells, []
    for column in {part.start for part in layout.arguments if part.kind in ("code", "whole")}:
        values = np.unique(cells[:, column]).astype(int).tolist()
        if values[0] >= 0 and values[-1] < 2 * len(values):
            found.append((column, values[0], values[-1], len(values)))
    return tuple(sorted(found))


def span_of(column: int, least: int, greatest: int) -> Range:
    """Gives the range in which every code from `least` to `greatest` is used."""
    return column, least, greatest, greatest - least + 1


def with_range(layout: Layout, new: Range) -> Layout:
    """Gives the layout with this range in place of the one for the same column."""
    ranges = tuple(new if own[0] == new[0] else own for own in layout.ranges or ())
    return layout._replace(ranges=ranges)


@functools.lru_cache(maxsize=32)
def narrowed(function: Callable[..., Any], layout: Layout) -> Layout:
    """Drops each range that the function never reads, and each least code that no size needs."""
    for own in layout.ranges or ():
        others = tuple(other for other in layout.ranges or () if other != own)
        trials = [layout._replace(ranges=others)]
        if gives_size(function, layout, own):
            trials.append(with_range(layout, span_of(own[0], 0, own[2])))
        same = (trial for trial in trials if _latents(function, trial) == layout.latents)
        layout = next(same, layout)
    return layout


def gives_size(function: Callable[..., Any], layout: Layout, own: Range) -> bool:
    """Says whether one more code in this range would change the shape of a latent site."""
    column, least, greatest, count = own
    wider = with_range(layout, (column, least, greatest + 1, count + 1))
    return _latents(function, wider) != layout.latents


def require_sizes_only(function: Callable[..., Any], layout: Layout) -> None:
    """Refuses a function that reads a column's values, although no size comes from them."""
    for own in layout.ranges or ():
        if not gives_size(function, layout, own):
            raise InputError(
                f"the function reads the values of {layout.name_of(own[0])!r}, so each request "
                f"would change every row's density. {_ONLY_SIZES}"
            )


def require_faithful_stand_ins(model: Program, rows: Rows) -> None:
    """Refuses a function whose density on the real columns is not the one on their stand-ins.

    Nothing is compiled with the rows in it, since compiled programs are cached on disk.
    """
    if not (ranges := model.layout.ranges):
        return
    cells, free = rows.cells, nearby(np.zeros(model.size), 8)

    def densities(cells: Cells) -> Vector:
        trace = model.trace(30 * free, cells)
        return jnp.stack([trace.log_likelihood(), trace.prior_terms().sum()])

    try:
        real = np.asarray(densities(cells))
    except Exception:  # the user's own code can raise anything
        real = None
    if real is None or not np.allclose(real, compiled()(densities)(cells), 1e-6, equal_nan=True):
        names = " or ".join(repr(model.layout.name_of(own[0])) for own in ranges)
        raise InputError(f"the function reads more of {names} than its range. {_ONLY_SIZES}")


def _latents(function: Callable[..., Any], layout: Layout) -> tuple[Latent, ...] | None:
    try:
        return survey(function, layout, 1).latents
    except InputError:
        return None
