"""Running a user's NumPyro function on rows. No other module touches NumPyro's handlers."""

import functools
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
from avu.core.errors import InputError
from avu.core.rows import ABSENT, Rows

# The design matrix with the target appended.
Cells: TypeAlias = Float[Array, "n width"]
Site: TypeAlias = dict[str, Any]


class Argument(NamedTuple):
    """`start` and `stop` are columns of the cells.

    The kinds are `real`, `whole` and `flag` for a numeric column, `code` for a text column's codes,
    `levels` for their number, and `matrix` for several columns. The span of the last but one, and
    of a `code`, is as long as there are levels. `level` reads a code from indicators.
    """

    name: str
    kind: str
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def value(self, cells: Cells) -> Any:
        block = cells[:, self.start : self.stop]
        if self.kind == "levels":
            return self.size
        if self.kind == "level":
            return (block @ np.arange(float(block.shape[1]))).astype(int)
        if self.kind in ("real", "matrix"):
            block = jnp.where(block == ABSENT, jnp.nan, block)
            return block if self.kind == "matrix" else block[:, 0]
        return block[:, 0].astype(bool if self.kind == "flag" else int)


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

    `row_plates` were given a fixed size, and get that of the rows at hand. `integrated` are the
    latent sites of one row. `ranges` has the column, the least and greatest value and the number of
    values of each column of codes that the function reads in NumPy. `grouping` is the column and
    the first code of the groups, and `own` lists each one's parameters.

    `fingerprint` and `responses` recognise the function. An older file has only the first.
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
    row_plates: tuple[str, ...] = ()
    integrated: tuple[str, ...] = ()
    ranges: tuple[tuple[int, ...], ...] | None = None
    grouping: tuple[int, ...] = ()
    own: tuple[tuple[int, ...], ...] = ()
    responses: tuple[float, ...] = ()

    def split(self, parameters: Vector) -> dict[str, Array]:
        ends = np.cumsum([latent.size for latent in self.latents])
        return {
            latent.name: jnp.asarray(parameters)[end - latent.size : end].reshape(latent.free_shape)
            for latent, end in zip(self.latents, ends, strict=True)
        }

    @property
    def spans(self) -> dict[int, tuple[int, int]]:
        """The first code and the number of codes of each column whose rows are counted by code."""
        spans = {own[0]: (own[1], own[2] - own[1] + 1) for own in self.ranges or ()}
        parts = (*self.arguments, *self.conditioned)
        spans |= {part.start: (0, part.size) for part in parts if part.kind == "code"}
        if self.grouping:
            spans[self.grouping[0]] = self.grouping[1], len(self.own)
        return spans

    def name_of(self, column: int) -> str:
        """The argument that receives this column of the cells."""
        named = (part for part in self.arguments if part.start == column and part.kind != "levels")
        return next(named).name

    def made_up_row(self) -> Float[jax.Array, "1 width"]:
        """Cells for evaluating the prior, which must not need anyone's row."""
        cells = np.ones((1, self.width))
        for argument in (*self.arguments, *self.conditioned):
            if argument.kind in ("whole", "code"):
                cells[:, argument.start] = 0.0
            elif argument.kind == "level":
                cells[:, argument.start + 1 : argument.stop] = 0.0
        return jnp.asarray(cells)


def undecorated(function: Any) -> Callable[..., Any]:
    """Without its handlers. As a decorator, one hides the function's signature."""
    if isinstance(function, functools.partial):
        return functools.partial(undecorated(function.func), *function.args, **function.keywords)
    is_handler = isinstance(function, numpyro.primitives.Messenger) and function.fn is not None
    return undecorated(function.fn) if is_handler else function


def cells_of(rows: Rows) -> Cells:
    """A masked row becomes a copy of a real one, so that it gives no NaN."""
    cells, present = jnp.column_stack([rows.x, rows.y]), rows.weight != 0
    return jnp.where(present[:, None], cells, cells[jnp.argmax(present)])


class Trace(NamedTuple):
    """One run of the function. `free` holds the unconstrained value of each latent site, and
    `local` that of each that belongs to the rows."""

    sites: dict[str, Site]
    free: dict[str, Array]
    observed: tuple[str, ...]
    local: dict[str, Array]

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

    def log_local_prior(self) -> Scalar:
        return jnp.asarray(sum(term.sum() for term in self._terms(list(self.local), self.local)))

    def of_type(self, kind: str) -> dict[str, Site]:
        return {name: site for name, site in self.sites.items() if site["type"] == kind}

    def prior_sites(self) -> list[str]:
        return [
            name for name in self.of_type("sample") if name not in (*self.observed, *self.local)
        ]

    def prior_terms(self) -> Vector:
        """Terms that sum to the log prior of the unconstrained parameters."""
        return jnp.concatenate(list(map(jnp.ravel, self._terms(self.prior_sites(), self.free))))

    def _terms(self, names: list[str], values: dict[str, Array]) -> list[Array]:
        terms = list(map(self.log_probability, names))
        for name, free in values.items():
            if _prefix(transform := biject_to(self.sites[name]["fn"].support)):
                elementwise = getattr(transform, "base_transform", transform)
                terms.append(elementwise.log_abs_det_jacobian(free, self.sites[name]["value"]))
        return terms

    def channels(self) -> Vector:
        """Everything through which the parameters can reach the likelihood."""
        return floats_of(self.declared() + self.undeclared())

    def declared(self) -> list[Any]:
        """The leaves of the observed sites, where a distribution should keep its parameters."""
        sites = (self.sites[name] for name in (*self.observed, *self.local))
        return jax.tree.leaves([[site[key] for key in ("fn", "value", "scale")] for site in sites])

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
    fresh: tuple[Mapping[str, Array], jax.Array] | None = None,
) -> Trace:
    """At the unconstrained values `free`, at the sites' own values, or at the prior's centre.

    `fresh` has masks of the values to draw from their prior instead, and a key for that. A site of
    the rows that is given no value gets one that differs from row to row.
    """
    used: dict[str, Array] = {}

    def value_of(site: Site) -> Array | None:
        _require_supported(site, layout.observed)
        if site["type"] != "sample" or site["is_observed"]:
            return None
        name, transform = site["name"], biject_to(site["fn"].support)
        if constrained is not None and name in constrained:
            used[name] = free[name] if free else transform.inv(constrained[name])
            return constrained[name]
        used[name] = free[name] if free and name in free else _centre(site, transform)
        if name in layout.integrated and not (free and name in free):
            axis = used[name].shape.index(len(cells))
            varied = 0.4 + jnp.sin(jax.lax.stop_gradient(cells).sum(1)) / 4
            used[name] += varied.reshape(-1, *[1] * (used[name].ndim - axis - 1))
        if fresh and name in fresh[0]:
            key = jax.random.fold_in(fresh[1], len(used))
            drawn = transform.inv(site["fn"].sample(key, site["kwargs"]["sample_shape"]))
            used[name] = jnp.where(fresh[0][name], drawn, used[name])
        return transform(used[name])

    data = {argument.name: argument.value(cells) for argument in layout.conditioned}
    model = handlers.substitute(handlers.condition(function, data), substitute_fn=value_of)
    sites = _sites(model, layout, cells, jax.random.key(0))
    local = {name: used.pop(name) for name in layout.integrated}
    return Trace(sites, used, layout.observed, local)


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
                _count_trials_in_integers(site["fn"])

    return _sites(handlers.substitute(Unobserve(function), values or {}), layout, cells, key)


def layers_of(distribution: Any) -> list[Any]:
    """The distribution, then the one that it wraps, and so on."""
    inner = layers_of(distribution.base_dist) if hasattr(distribution, "base_dist") else []
    return [distribution, *inner]


def is_censored(distribution: Any) -> bool:
    """By name, since not every release of NumPyro has these classes."""
    return type(distribution).__name__.endswith("CensoredDistribution")


def _count_trials_in_integers(distribution: Any) -> None:
    """A column of trials arrives as floats, which NumPyro can score but cannot sample with."""
    distribution = layers_of(distribution)[-1]
    trials = getattr(distribution, "total_count", None)
    is_count = distribution.arg_constraints.get("total_count") is constraints.nonnegative_integer
    if is_count and isinstance(trials, jax.Array):
        distribution.total_count = jnp.asarray(trials).astype(int)


class _WholePlates(numpyro.primitives.Messenger):
    """No plate subsamples, and those of the rows are as long as the rows at hand."""

    def __init__(self, function: Any, row_plates: tuple[str, ...], n_rows: int):
        super().__init__(function)
        self.row_plates, self.n_rows, self.sizes = row_plates, n_rows, dict[str, int]()

    def process_message(self, site: Site) -> None:
        if site["type"] == "plate":
            size = self.sizes[site["name"]] = site["args"][0]
            length = self.n_rows if site["name"] in self.row_plates else size
            site.update(args=(size, None), value=jnp.arange(length))
        elif site["type"] == "subsample":
            site["kwargs"]["event_dim"] = None
        elif site["type"] == "sample":  # a short plate has scaled it up
            frames = site["cond_indep_stack"]
            if (share := math.prod(f.size / self.sizes[f.name] for f in frames)) != 1:
                site["scale"] = site["scale"] * share


def _sites(model: Any, layout: Layout, cells: Cells, key: jax.Array) -> dict[str, Site]:
    arguments = {argument.name: argument.value(cells) for argument in layout.arguments}
    if layout.ranges is not None:
        ranges = {column: rest for column, *rest in layout.ranges}
        for part in layout.arguments:
            _open_to_numpy(arguments[part.name], ranges.get(part.start))
    model = _WholePlates(model, layout.row_plates, len(cells))
    with numpyro.validation_enabled(False):
        return handlers.trace(handlers.seed(model, key)).get_trace(**arguments)


def _open_to_numpy(column: Any, codes: list[int] | None) -> None:
    """Let a traced column through NumPy's elementwise functions. If it holds codes, whatever asks
    for its values gets each code once, so that sizes are the whole table's on any row.

    JAX accepts only its own tracers as indices, so the tracer's class is changed, and not wrapped.
    """

    def elementwise(_: Any, function: np.ufunc, method: str, *parts: Any, **options: Any) -> Any:
        twin = getattr(jnp, function.__name__, None) if method == "__call__" else None
        return twin(*parts, **options) if twin else NotImplemented

    members: dict[str, Any] = {"__slots__": (), "__array_ufunc__": elementwise}
    if codes:
        least, greatest, count = codes
        values = np.r_[least + np.arange(count - 1), greatest]
        for name in ("__array__", "__iter__", "tolist", "max", "min"):
            members[name] = staticmethod(getattr(values, name))
    if isinstance(column, Tracer):
        column.__class__ = type("Column", (type(column),), members)


def _require_supported(site: Site, observed: tuple[str, ...]) -> None:
    name = site.get("name")
    if site["type"] == "control_flow":
        raise InputError(
            "scan and cond are not supported: a recursion couples the rows. Put the earlier values "
            "that a row needs in columns of its own"
        )
    if site["type"] in ("param", "mutable"):
        raise InputError(
            f"the site {name!r} is a {site['type']}; give it a prior with sample, or a fixed "
            "value, as LocScaleReparam(0) does"
        )
    if site["type"] == "sample" and not site["is_observed"]:
        if name in observed:
            raise InputError(f"the site {name!r} has no data; pass it a column as obs=")
        if site["fn"].is_discrete:
            raise InputError(
                f"the site {name!r} is a discrete latent variable; "
                "sum it out, as MixtureSameFamily does"
            )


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
