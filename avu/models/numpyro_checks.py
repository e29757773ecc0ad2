"""Checks on real rows that a NumPyro function is a prior times one term for each row."""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify

from avu.core.arrays import Array, Code, Flag, Scalar, Vector
from avu.core.compilation import compiled
from avu.core.errors import InputError
from avu.core.rows import Rows
from avu.models.automatic import MAX_RANK, measure_rank
from avu.models.numpyro_identity import fingerprint_of, responses_of
from avu.models.numpyro_program import Program, nearby
from avu.models.numpyro_structure import with_groups
from avu.models.numpyro_tracing import Layout, cells_of
from avu.tables.table import Table

# Chosen by hand. Measuring a row's rank takes a gradient for each number in its distributions.
_MAX_CHANNELS = 40
# Chosen by hand: the rows on which sites are compared, and the relative gap that counts as none.
_SAMPLE, _ROUNDING = 2048, 1e-7


def measured(model: Program, rows: Rows, table: Table, n_channels: int, by: str | None) -> Program:
    """Checks that a program factorises over the rows, and measures the rest of its layout.

    That is its prior's centre and curvature, its fingerprint, its groups, and the number of
    directions along which each term varies.

    Args:
        model: A program whose arguments and sites are known.
        rows, table: The rows as they are encoded, and as they were read, for messages.
        n_channels: How many numbers one row's distributions hold. With too many, the rows are
            integrated in all directions.
        by: The argument by which to group the parameters, if that is possible.

    Returns:
        The program with its whole layout.

    Raises:
        InputError: If a site couples the rows, the prior depends on them, or `check_rows` fails.
    """
    layout, is_gaussian = described(model)
    centre = np.array(layout.centre)
    point = nearby(centre, 1)
    sample = rows.take(np.linspace(0, len(rows.y) - 1, min(len(rows.y), _SAMPLE)).astype(int))
    gaps = jax.device_get(_compare(model, sample, point))
    differing = [name for name, gap in gaps.items() if not gap < _ROUNDING]
    for name in differing:
        if name in (*layout.observed, *layout.integrated):
            raise InputError(
                f"the site {name!r} is not a sum of one term for each row. Standardising inside "
                "the function, as (x - x.mean()) / x.std() does, couples the rows, and so does "
                "a lag or a sum over them. Write constants, as in (x - 50) / 10, or prepare the "
                "column in the table"
            )
        if name not in layout.derived:
            raise InputError(
                f"the site {name!r} depends on the rows. Name it in observed if it is part of "
                "their likelihood; a prior must not be set from the data, "
                "so write its scale as a constant"
            )
    check_rows(model, rows, table, point)
    derived = tuple(name for name in layout.derived if name not in differing)
    model = with_groups(replace(model, layout=layout._replace(derived=derived)), rows, by)
    if model.sparse:
        return model
    of_rows, of_prior = n_channels <= _MAX_CHANNELS, not is_gaussian
    ranks = _ranks(model.ungrouped, of_rows, of_prior, sample, point, centre)
    row_rank, prior_rank = (max(1, int(rank)) if rank <= MAX_RANK else None for rank in ranks)
    ranked = model.layout._replace(row_rank=row_rank, prior_rank=0 if is_gaussian else prior_rank)
    return replace(model, layout=ranked)


def described(model: Program) -> tuple[Layout, bool]:
    """Measures the parts of a layout that need no rows, and says if the prior is Gaussian.

    Gaussian here means independent normals, so that the centre and curvature describe it fully.

    Raises:
        InputError: If the prior's centre or curvature is not finite.
    """
    centre, curvature, is_gaussian, fingerprint = jax.device_get(_describe_prior(model.ungrouped))
    if not np.isfinite([centre, curvature]).all():
        raise InputError("the prior's density is not finite at its centre; check its parameters")
    layout = model.layout._replace(
        centre=tuple(centre.tolist()),
        curvature=tuple(curvature.tolist()),
        fingerprint=tuple(np.nan_to_num(fingerprint).tolist()),
        responses=tuple(responses_of(model).tolist()),
    )
    return layout, bool(is_gaussian)


def check_rows(
    model: Program, rows: Rows, table: Table, point: Vector, with_target: bool = True
) -> None:
    """Refuses rows on which JAX would silently clamp an index or score an impossible value.

    Args:
        model: The program.
        rows, table: The rows as they are encoded, and as they were read, for messages.
        point: Any parameters at which to run the function.
        with_target: Whether the rows are to be fitted. If not, their targets and groups are not
            checked.

    Raises:
        InputError: For the first row that has a fraction where a whole number is needed, an index
            out of range, a new group, or a value outside its distribution's support.
    """
    layout, cells = model.layout, rows.cells
    for part in layout.inputs:
        values = cells[:, min(part.start, layout.width - 1)]
        if part.kind in ("whole", "flag") and len(bad := np.flatnonzero(values != np.rint(values))):
            raise InputError(f"{table.where(bad[0])}: {part.name!r} must be a whole number")
    errors, possible = _inspect_rows(model.ungrouped, rows.padded(), point)
    if any(np.any(leaf) for leaf in jax.tree.leaves(errors) if leaf.dtype == bool):
        row = min(map(int, re.findall(r"mapped index (\d+)", errors.get())), default=0)
        raise InputError(
            f"{table.where(row)} makes the function index past the end of an array; "
            "codes start at zero, and --categorical numbers a column's values for you"
        )
    if with_target and layout.grouping:
        (column, first), count = layout.grouping, len(layout.own)
        codes = cells[:, column] - first
        if len(bad := np.flatnonzero((codes < 0) | (codes >= count))):
            raise InputError(
                f"{table.where(bad[0])}: this {layout.name_of(column)!r} is new to the model, so "
                "refit on the whole table with --allow-changes"
            )
    for name, allowed in possible.items():
        if with_target and len(bad := np.flatnonzero(~np.asarray(allowed)[: len(cells)])):
            raise InputError(
                f"{table.where(bad[0])} has no finite log likelihood at the site {name!r}; "
                "check that its value is in the distribution's support"
            )


@compiled(0)
def _describe_prior(model: Program) -> tuple[Vector, Vector, Flag, Vector]:
    """Gives the prior's centre, its curvature, whether it is Gaussian, and the fingerprint."""
    centre = model.run(None).parameters()
    slope = jax.grad(lambda at: -model.log_prior(None, at))
    curvature = jnp.clip(jnp.diagonal(jax.jacfwd(slope)(centre)), 1e-12)
    moves = np.random.default_rng(0).standard_normal((8, centre.size)) * 2 / jnp.sqrt(curvature)
    misses = (jax.vmap(slope)(centre + moves) - curvature * moves) / jnp.sqrt(curvature)
    return centre, curvature, jnp.abs(misses).max() < 1e-9, fingerprint_of(model)


@compiled(0)
def _inspect_rows(
    model: Program, rows: Rows, point: Vector
) -> tuple[checkify.Error, dict[str, Flag]]:
    # Outside the checks, since the transforms of matrices index out of range on purpose.
    prior = model.trace(point)
    values = prior.values(prior.free)

    def possible(row: Array) -> dict[str, Flag]:
        trace = model.run(row[None], prior.free, values)
        return {
            name: trace.in_support(name) & ~jnp.isnan(trace.log_probability(name).sum())
            for name in model.layout.observed
        }

    return jax.vmap(checkify.checkify(possible, checkify.index_checks))(cells_of(rows))


@compiled(0, 1, 2)
def _ranks(
    model: Program, of_rows: bool, of_prior: bool, rows: Rows, point: Vector, centre: Vector
) -> tuple[Code, Code]:
    return (
        measure_rank(model.row_terms(rows), point) if of_rows else MAX_RANK + 1,
        measure_rank(model.prior_terms(), centre) if of_prior else MAX_RANK + 1,
    )


@compiled(0)
def _compare(model: Program, rows: Rows, point: Vector) -> dict[str, Scalar]:
    """Gives each site's gap between the whole table and the rows one by one, or no row."""
    cells, layout = cells_of(rows), model.layout
    whole, blank = model.trace(point, cells), model.trace(point)

    def gap(first: Array, second: Array) -> Scalar:
        # An impossible value has a message of its own.
        relative = jnp.abs(first - second) / (1 + jnp.abs(first))
        return jnp.where(jnp.isfinite(first), relative, 0.0).max()

    def by_row(row: Array) -> dict[str, Scalar]:
        trace = model.trace(point, row[None])
        names = *layout.observed, *trace.local
        return {name: trace.log_probability(name).sum() for name in names}

    apart = {name: parts.sum() for name, parts in jax.vmap(by_row)(cells).items()}
    apart |= {name: blank.log_probability(name).sum() for name in whole.prior_sites()}
    gaps = {name: gap(whole.log_probability(name).sum(), apart[name]) for name in apart}
    for name in layout.derived:
        gaps[name] = gap(whole.sites[name]["value"], blank.sites[name]["value"])
    return gaps
