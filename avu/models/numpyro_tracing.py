"""Running a user's NumPyro function on rows. No other module touches NumPyro's handlers."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.core import Tracer
from jaxtyping import Float
from numpyro import distributions, handlers
from numpyro.distributions import constraints
from numpyro.distributions.transforms import IdentityTransform, biject_to

from avu.core.arrays import Array, Flag, Scalar, Vector
from avu.core.rows import ABSENT, Rows
from avu.errors import InputError

# The design matrix with the target appended.
Cells: TypeAlias = Float[Array, "n width"]
Site: TypeAlias = dict[str, Any]


class Argument(NamedTuple):
    """`start` and `stop` are columns of the cells.

    The kinds are `real`, `whole` and `flag` for a numeric column, `level` for the code of a text
    column, `levels` for their number, and `matrix` for several columns.
    """

    name: str
    kind: str
    start: int
    stop: int

    def value(self, cells: Cells) -> Any:
        block = cells[:, self.start : self.stop]
        if self.kind == "levels":
            return self.stop - self.start
        if self.kind == "level":
            return (block @ np.arange(float(block.shape[1]))).astype(int)
        if self.kind in ("real", "matrix"):
            block = jnp.where(block == ABSENT, jnp.nan, block)
            return block if self.kind == "matrix" else block[:, 0]
        return block[:, 0].astype(int if self.kind == "whole" else bool)


class Latent(NamedTuple):
    """`shape` is the site's own, and `free_shape` that of its unconstrained value."""

    name: str
    shape: tuple[int, ...]
    free_shape: tuple[int, ...]
    prefix: str

    @property
    def size(self) -> int:
        return math.prod(self.free_shape)

    @property
    def names(self) -> list[str]:
        return [
            self.prefix + self.name + (str(list(index)).replace(" ", "") if index else "")
            for index in np.ndindex(self.free_shape)
        ]


class Layout(NamedTuple):
    """`conditioned` gives data to the observed sites that the function leaves without any.

    `centre` and `curvature` describe a Gaussian near the prior. `derived` are the deterministic
    sites that do not depend on the rows. The ranks are as in `avu.models.automatic`.
    """

    width: int
    arguments: tuple[Argument, ...]
    conditioned: tuple[Argument, ...]
    observed: tuple[str, ...]
    temperature: float
    latents: tuple[Latent, ...] = ()
    derived: tuple[str, ...] = ()
    centre: tuple[float, ...] = ()
    curvature: tuple[float, ...] = ()
    row_rank: int | None = None
    prior_rank: int | None = None
    fingerprint: tuple[float, ...] = ()

    def split(self, parameters: Vector) -> dict[str, Array]:
        ends = np.cumsum([latent.size for latent in self.latents])
        return {
            latent.name: jnp.asarray(parameters)[end - latent.size : end].reshape(latent.free_shape)
            for latent, end in zip(self.latents, ends, strict=True)
        }

    def made_up_row(self) -> Float[jax.Array, "1 width"]:
        """Cells for evaluating the prior, which must not need anyone's row."""
        cells = np.ones((1, self.width))
        for argument in (*self.arguments, *self.conditioned):
            if argument.kind == "whole":
                cells[:, argument.start] = 0.0
            elif argument.kind == "level":
                cells[:, argument.start + 1 : argument.stop] = 0.0
        return jnp.asarray(cells)


def cells_of(rows: Rows) -> Cells:
    """A masked row becomes a copy of a real one, so that it gives no NaN."""
    cells, present = jnp.column_stack([rows.x, rows.y]), rows.weight != 0
    return jnp.where(present[:, None], cells, cells[jnp.argmax(present)])


class Trace(NamedTuple):
    """One run of the function. `free` holds the unconstrained value of each latent site."""

    sites: dict[str, Site]
    free: dict[str, Array]
    observed: tuple[str, ...]

    def log_probability(self, name: str) -> Array:
        """Element by element where it factorises, with the site's mask and scale applied."""
        site = self.sites[name]
        distribution = site["fn"]
        while type(distribution) is distributions.Independent and site["scale"] is None:
            distribution = distribution.base_dist
        value = distribution.log_prob(site["value"])
        return value if site["scale"] is None else value * site["scale"]

    def log_likelihood(self) -> Scalar:
        return jnp.asarray(sum(self.log_probability(name).sum() for name in self.observed))

    def of_type(self, kind: str) -> dict[str, Site]:
        return {name: site for name, site in self.sites.items() if site["type"] == kind}

    def prior_sites(self) -> list[str]:
        return [name for name in self.of_type("sample") if name not in self.observed]

    def prior_terms(self) -> Vector:
        """Terms that sum to the log prior of the unconstrained parameters."""
        terms = [self.log_probability(name) for name in self.prior_sites()]
        for name, free in self.free.items():
            if _prefix(transform := biject_to(self.sites[name]["fn"].support)):
                terms.append(transform.log_abs_det_jacobian(free, self.sites[name]["value"]))
        return jnp.concatenate([jnp.ravel(term) for term in terms])

    def channels(self) -> Vector:
        """Everything through which the parameters can reach the likelihood."""
        return floats_of(self.declared() + self.undeclared())

    def declared(self) -> list[Any]:
        """The leaves of the observed sites, where a distribution should keep its parameters."""
        return jax.tree.leaves(
            [[self.sites[name][key] for key in ("fn", "value", "scale")] for name in self.observed]
        )

    def undeclared(self) -> list[Any]:
        """Any other traced value that the likelihood reads: an attribute, a closure, a global."""
        declared = set(map(id, self.declared()))
        read = jax.make_jaxpr(lambda: self.log_likelihood())().consts
        return [part for part in read if isinstance(part, Tracer) and id(part) not in declared]

    def latents(self) -> tuple[Latent, ...]:
        return tuple(
            Latent(name, site["value"].shape, free.shape, _prefix(biject_to(site["fn"].support)))
            for name, free in self.free.items()
            for site in [self.sites[name]]
        )

    def in_support(self, name: str) -> Flag:
        """Whether each observation is possible, or else masked out."""
        site = self.sites[name]
        inside = site["fn"].support(site["value"])
        if site["fn"].is_discrete:
            inside = inside & jnp.isfinite(site["fn"].log_prob(site["value"]))
        return jnp.all(inside | (self.log_probability(name).sum() == 0))


def floats_of(parts: list[Any]) -> Vector:
    floats = [part.ravel() for part in map(jnp.asarray, parts) if part.dtype.kind == "f"]
    return jnp.concatenate(floats or [jnp.zeros(0)])


def run(
    function: Callable[..., Any],
    layout: Layout,
    cells: Cells,
    free: Mapping[str, Array] | None = None,
    constrained: Mapping[str, Array] | None = None,
) -> Trace:
    """At the unconstrained values `free`, at the sites' own values, or at the prior's centre."""
    used: dict[str, Array] = {}

    def value_of(site: Site) -> Array | None:
        _require_supported(site, layout.observed)
        if site["type"] != "sample" or site["is_observed"]:
            return None
        name, transform = site["name"], biject_to(site["fn"].support)
        if constrained is not None:
            used[name] = transform.inv(constrained[name])
            return constrained[name]
        used[name] = _centre(site, transform) if free is None else free[name]
        return transform(used[name])

    data = {argument.name: argument.value(cells) for argument in layout.conditioned}
    model = handlers.substitute(handlers.condition(function, data), substitute_fn=value_of)
    return Trace(_sites(model, layout, cells, jax.random.key(0)), used, layout.observed)


def simulate(
    function: Callable[..., Any],
    layout: Layout,
    cells: Cells,
    key: jax.Array,
    values: Mapping[str, Array] | None = None,
) -> dict[str, Site]:
    """Draw the observed sites afresh, and the latent ones too unless `values` gives them."""

    class Unobserve(numpyro.primitives.Messenger):
        def process_message(self, site: Site) -> None:
            if site["type"] == "sample" and site["name"] in layout.observed:
                if site["value"] is not None and not site["fn"].event_shape:
                    shape = jnp.broadcast_shapes(site["fn"].batch_shape, jnp.shape(site["value"]))
                    site["fn"] = site["fn"].expand(shape)
                site.update(value=None, is_observed=False)

    return _sites(handlers.substitute(Unobserve(function), values or {}), layout, cells, key)


def _sites(model: Any, layout: Layout, cells: Cells, key: jax.Array) -> dict[str, Site]:
    arguments = {argument.name: argument.value(cells) for argument in layout.arguments}
    with numpyro.validation_enabled(False):
        return handlers.trace(handlers.seed(model, key)).get_trace(**arguments)


def _require_supported(site: Site, observed: tuple[str, ...]) -> None:
    name = site.get("name")
    if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
        raise InputError(f"the plate {name!r} subsamples its rows; remove subsample_size")
    if site["type"] in ("param", "mutable"):
        raise InputError(f"the site {name!r} is a {site['type']}; give it a prior with sample")
    if site["type"] == "sample" and not site["is_observed"]:
        if name in observed:
            raise InputError(f"the site {name!r} has no data; pass it a column as obs=")
        if site["fn"].is_discrete:
            raise InputError(f"the site {name!r} is a discrete latent variable; sum it out")


def _prefix(transform: Any) -> str:
    """How a parameter's name says that it is a site's unconstrained value."""
    transform = getattr(transform, "base_transform", transform)
    if isinstance(transform, IdentityTransform):
        return ""
    return "log_" if transform.codomain is constraints.positive else "free_"


def _centre(site: Site, transform: Any) -> Array:
    shape = transform.inverse_shape(site["kwargs"]["sample_shape"] + site["fn"].shape())
    if not _prefix(transform):
        with suppress(NotImplementedError):
            return jnp.zeros(shape) + jnp.nan_to_num(site["fn"].mean, posinf=0.0, neginf=0.0)
    return jnp.zeros(shape)
