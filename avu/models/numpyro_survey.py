"""Runs a NumPyro function on shapes alone, to list its sites. Nothing is compiled."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from avu.core.errors import InputError
from avu.models import numpyro_tracing as tracing
from avu.models.numpyro_tracing import Latent, Layout

_READS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


class Survey(NamedTuple):
    """The sites of a function, on a table with a given number of rows.

    `n_channels` is the size of `Trace.channels`, and `plates` has each plate's declared size.
    """

    latents: tuple[Latent, ...]
    counts: dict[str, int]  # the number of log probabilities at each site
    deterministic: list[tuple[str, tuple[int, ...]]]  # each such site's name and shape
    n_channels: int
    plates: dict[str, int]


class ReadsValuesError(InputError):
    """The function asks for the values of a column that is traced."""


class NoSuchSiteError(InputError):
    """A site that was named as observed is not. `with_data` lists the sites that are."""

    def __init__(self, message: str, with_data: Sequence[str]):
        super().__init__(message)
        self.with_data = tuple(with_data)


def survey(function: Callable[..., Any], layout: Layout, n_rows: int) -> Survey:
    """Lists a function's sites on a table of so many rows, by tracing it without values.

    Raises:
        ReadsValuesError: If the function needs a column's values in Python or NumPy.
        NoSuchSiteError: If a site of `layout.observed` is not an observed site of the function.
        InputError: If the function fails in any other way.
    """
    found = []

    def record(cells: tracing.Cells) -> None:
        trace = tracing.run(function, layout, cells)
        observed = [name for name, site in trace.of_type("sample").items() if site["is_observed"]]
        if absent := [name for name in layout.observed if name not in observed]:
            remedy = f"name one of {observed[:12]} with --observed"
            raise NoSuchSiteError(
                f"the function has no observed site {absent[0]!r}; {remedy}", observed
            )
        counts = {name: jnp.size(trace.log_probability(name)) for name in trace.of_type("sample")}
        plates = {name: site["args"][0] for name, site in trace.of_type("plate").items()}
        derived = trace.of_type("deterministic")
        deterministic = [(name, jnp.shape(site["value"])) for name, site in derived.items()]
        found.append(Survey(trace.latents(), counts, deterministic, trace.channels().size, plates))

    try:
        jax.eval_shape(record, jax.ShapeDtypeStruct((n_rows, layout.width), jnp.float64))
    except InputError:
        raise
    except Exception as error:  # the user's own code can raise anything
        if isinstance(error, _READS_VALUES) or "unhashable" in str(error):
            raise ReadsValuesError(
                "the function reads a column's values in Python or NumPy, as an `if` or np.mean "
                "does. Use jax.numpy, such as jnp.where, and write a mean or a scale as a constant"
            ) from error
        cause = (str(error).splitlines() or [""])[0]
        raise InputError(f"the function failed with {type(error).__name__}: {cause}") from error
    return found[0]
