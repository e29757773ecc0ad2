"""Finding a function's sites from shapes alone, and refusing those that cannot be unlearnt."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from avu.errors import InputError
from avu.programs import tracing
from avu.programs.layout import Latent, Layout
from avu.values.precision import Array

_READS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


class Survey(NamedTuple):
    latents: tuple[Latent, ...]
    with_data: dict[str, int]  # the number of log probabilities at each site that has data
    deterministic: dict[str, tuple[int, ...]]
    n_channels: int


def survey_sites(function: Callable[..., Any], layout: Layout, n_rows: int) -> tuple[Layout, int]:
    """The layout with its sites, and how many numbers a row's distributions hold."""
    layout = _with_own_data(function, layout, n_rows)
    whole = _survey(function, layout, n_rows)
    if not whole.latents:
        raise InputError("the function has no latent site, so there is nothing to learn")
    by_row = [latent.name for latent in whole.latents if n_rows in latent.shape]
    try:
        single = _survey(function, layout, 1)
    except InputError as error:
        if by_row:
            raise _per_row(by_row[0]) from error
        raise InputError(
            f"the site {layout.observed[0]!r} must work on one row at a time, so take sizes from "
            f"the columns, as in plate('rows', len(y)). On one row, {error}"
        ) from error
    for latent in whole.latents:
        if latent not in single.latents:
            raise _per_row(latent.name)
    for name in layout.observed:
        if whole.with_data[name] == n_rows * single.with_data[name]:
            continue
        if by_row and whole.with_data[name] == single.with_data[name]:
            raise _per_row(by_row[0])
        raise InputError(
            f"the site {name!r} has {whole.with_data[name]} log probabilities for {n_rows} rows "
            f"and {single.with_data[name]} for one. Size its plate by len() of a column, and "
            "check that no (n, 1) array broadcasts against it"
        )
    derived = [
        name
        for name, shape in whole.deterministic.items()
        if single.deterministic.get(name) == shape
    ]
    layout = layout._replace(latents=whole.latents, derived=tuple(derived))
    return _relaxed(function, layout), single.n_channels


def _per_row(name: str) -> InputError:
    return InputError(
        f"the site {name!r} has a latent variable for each row; integrate it out, or give it a "
        "fixed size and index it by a column, as in theta[group]"
    )


def _with_own_data(function: Callable[..., Any], layout: Layout, n_rows: int) -> Layout:
    """Condition only the observed sites that the function does not observe itself."""
    for argument in layout.conditioned:
        trial = layout._replace(conditioned=tuple(set(layout.conditioned) - {argument}))
        with suppress(InputError):
            _survey(function, trial, n_rows)
            layout = layout._replace(conditioned=tuple(sorted(trial.conditioned)))
    return layout


def _relaxed(function: Callable[..., Any], layout: Layout) -> Layout:
    """A whole-numbered column is real unless the function needs integers: new rows may differ."""
    columns = {part.start for part in layout.arguments + layout.conditioned if part.kind == "whole"}
    for column in sorted(columns):
        arguments, conditioned = (
            tuple(
                part._replace(kind="real") if (part.kind, part.start) == ("whole", column) else part
                for part in parts
            )
            for parts in (layout.arguments, layout.conditioned)
        )
        trial = layout._replace(arguments=arguments, conditioned=conditioned)
        with suppress(InputError):
            _survey(function, trial, 1)
            layout = trial
    return layout


def _survey(function: Callable[..., Any], layout: Layout, n_rows: int) -> Survey:
    found = []

    def inspect(cells: Array) -> None:
        trace = tracing.run(function, layout, cells)
        sites = trace.sites
        with_data = {
            name: jnp.size(trace.log_probability(name))
            for name, site in sites.items()
            if site["type"] == "sample" and site["is_observed"]
        }
        if absent := [name for name in layout.observed if name not in with_data]:
            raise InputError(
                f"the function has no observed site {absent[0]!r}; name one of "
                f"{list(with_data)} with --observed"
            )
        deterministic = {
            name: jnp.shape(site["value"])
            for name, site in sites.items()
            if site["type"] == "deterministic"
        }
        size = trace.channels().size
        found.append(Survey(trace.latents(), with_data, deterministic, size))

    try:
        jax.eval_shape(inspect, jax.ShapeDtypeStruct((n_rows, layout.width), jnp.float64))
    except InputError:
        raise
    except _READS_VALUES as error:
        raise InputError(
            "the function reads a column's values in Python or NumPy, as in np.log(x) or "
            "len(np.unique(group)). Use jax.numpy, and write a number of groups as a constant, "
            "or take it from an argument n_group for a text column named group"
        ) from error
    except Exception as error:  # the user's own code can raise anything
        cause = (str(error).splitlines() or [""])[0]
        raise InputError(f"the function failed with {type(error).__name__}: {cause}") from error
    return found[0]
