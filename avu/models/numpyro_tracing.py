"""Runs a user's NumPyro function on rows. No other module touches NumPyro's handlers."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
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
    """Says which cells of a row an argument of the function receives, and in what form.

    Attributes:
        name: The name of the argument, or of the observed site that is given data.
        kind: "real", "whole" or "flag" for a numeric column, as floats, integers or Booleans.
            "matrix" for several columns. "code" for a text column that is stored as codes, "level"
            for one that is stored as indicators, and "levels" for its number of levels.
        start: The first column of the cells.
        stop: One past the last. For "code" and "levels" it is `start` plus the number of levels.
    """

    name: str
    kind: str
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def value(self, cells: Cells) -> Any:
        """Gives what the function receives for this argument, on these rows."""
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
    """A latent site of the function, which is a block of the flat parameters.

    Attributes:
        name: The site's name.
        shape: The shape of the site's own value.
        free_shape: The shape of its unconstrained value.
        prefix: What its parameters' names start with: "log_" for a positive site, "free_" for any
            other constrained one, and otherwise nothing.
    """

    name: str
    shape: tuple[int, ...]
    free_shape: tuple[int, ...]
    prefix: str

    @property
    def size(self) -> int:
        return math.prod(self.free_shape)

    @property
    def names(self) -> list[str]:
        """The name of each of its parameters, such as "log_sigma" or "beta[0,1]"."""
        return [
            self.prefix + self.name + (str(list(index)).replace(" ", "") if index else "")
            for index in np.ndindex(self.free_shape)
        ]


class Layout(NamedTuple):
    """How a NumPyro function meets a table, and what was measured of it. A file stores this.

    Attributes:
        width: The number of cells in a row, with the target last.
        arguments: What each argument of the function receives.
        conditioned: The data for each observed site that the function leaves without any.
        observed: The sites that make up a row's likelihood.
        temperature: The factor on the log likelihood.
        latents: The latent sites, in the order of the flat parameters.
        derived: The deterministic sites that do not depend on the rows.
        centre, curvature: The means and precisions of independent normals near the prior.
        row_rank, prior_rank: The `Terms.rank` of the rows' terms and of the prior's. A `prior_rank`
            of 0 means that those normals are the prior.
        fingerprint, responses: The values by which the function is recognised. An older file has
            only the first.
        row_plates: Plates that were declared with a fixed size, and get that of the rows at hand.
        integrated: The latent sites that belong to one row, and are integrated out of its loss.
        ranges: For each column of codes that the function reads in NumPy: its position, its least
            and greatest code, and its number of codes. None if no column needs to pass through
            NumPy.
        grouping: The position of the column of groups and its first code, or nothing.
        own: The positions of each group's own parameters.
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
        """Splits flat parameters into the unconstrained value of each latent site."""
        ends = np.cumsum([latent.size for latent in self.latents])
        return {
            latent.name: jnp.asarray(parameters)[end - latent.size : end].reshape(latent.free_shape)
            for latent, end in zip(self.latents, ends, strict=True)
        }

    @property
    def inputs(self) -> tuple[Argument, ...]:
        """Everything that receives cells: the arguments, and then the conditioned sites."""
        return self.arguments + self.conditioned

    @property
    def spans(self) -> dict[int, tuple[int, int]]:
        """The first code and the number of codes of each column whose rows are counted by code."""
        spans = {own[0]: (own[1], own[2] - own[1] + 1) for own in self.ranges or ()}
        spans |= {part.start: (0, part.size) for part in self.inputs if part.kind == "code"}
        if self.grouping:
            spans[self.grouping[0]] = self.grouping[1], len(self.own)
        return spans

    def name_of(self, column: int) -> str:
        """Gives the name of the argument that receives this column of the cells."""
        named = (part for part in self.arguments if part.start == column and part.kind != "levels")
        return next(named).name

    def synthetic_row(self) -> Float[jax.Array, "1 width"]:
        """Gives one synthetic row, so that the prior can be evaluated without anyone's data."""
        cells = np.ones((1, self.width))
        for argument in self.inputs:
            if argument.kind in ("whole", "code"):
                cells[:, argument.start] = 0.0
            elif argument.kind == "level":
                cells[:, argument.start + 1 : argument.stop] = 0.0
        return jnp.asarray(cells)


def undecorated(function: Any) -> Callable[..., Any]:
    """Strips NumPyro handlers from a function, since as decorators they hide its signature."""
    if isinstance(function, functools.partial):
        return functools.partial(undecorated(function.func), *function.args, **function.keywords)
    is_handler = isinstance(function, numpyro.primitives.Messenger) and function.fn is not None
    return undecorated(function.fn) if is_handler else function


def cells_of(rows: Rows) -> Cells:
    """Joins x and y. A row of weight zero becomes a copy of a real one, so it gives no NaN."""
    cells, present = jnp.column_stack([rows.x, rows.y]), rows.weight != 0
    return jnp.where(present[:, None], cells, cells[jnp.argmax(present)])


class Trace(NamedTuple):
    """The record of one run of the function.

    Attributes:
        sites: NumPyro's record of each site.
        free: The unconstrained value of each latent site that is a parameter.
        observed: The names of the sites that make up the likelihood.
        local: The unconstrained value of each latent site that belongs to the rows.
    """

    sites: dict[str, Site]
    free: dict[str, Array]
    observed: tuple[str, ...]
    local: dict[str, Array]

    def log_probability(self, name: str) -> Array:
        """Gives a site's log density, masked and scaled, and elementwise where it factorises."""
        site = self.sites[name]
        distribution = site["fn"]
        while type(distribution) is distributions.Independent and site["scale"] is None:
            distribution = distribution.base_dist
        value = distribution.log_prob(site["value"])
        return value if site["scale"] is None else value * site["scale"]

    def log_likelihood(self) -> Scalar:
        """Sums the log densities of the observed sites, without the temperature."""
        return jnp.asarray(sum(self.log_probability(name).sum() for name in self.observed))

    def log_local_prior(self) -> Scalar:
        """Gives the log prior of the rows' own latent variables, on the unconstrained scale."""
        return jnp.asarray(sum(term.sum() for term in self._terms(list(self.local), self.local)))

    def of_type(self, kind: str) -> dict[str, Site]:
        return {name: site for name, site in self.sites.items() if site["type"] == kind}

    def values(self, names: Iterable[str]) -> dict[str, Array]:
        """Gives the values of these sites. That of a latent site is its constrained one."""
        return {name: self.sites[name]["value"] for name in names}

    def parameters(self) -> Vector:
        """Joins the unconstrained values into flat parameters, which undoes `Layout.split`."""
        return jnp.concatenate([value.ravel() for value in self.free.values()])

    def prior_sites(self) -> list[str]:
        """Names the sample sites that belong to neither the likelihood nor the rows."""
        of_rows = *self.observed, *self.local
        return [name for name in self.of_type("sample") if name not in of_rows]

    def prior_terms(self) -> Vector:
        """Gives terms that sum to the log prior of the unconstrained parameters.

        They are the sites' log densities, and the log Jacobians of the maps onto their supports.
        """
        return jnp.concatenate(list(map(jnp.ravel, self._terms(self.prior_sites(), self.free))))

    def _terms(self, names: list[str], values: dict[str, Array]) -> list[Array]:
        terms = list(map(self.log_probability, names))
        for name, free in values.items():
            if _prefix(transform := biject_to(self.sites[name]["fn"].support)):
                elementwise = getattr(transform, "base_transform", transform)
                terms.append(elementwise.log_abs_det_jacobian(free, self.sites[name]["value"]))
        return terms

    def channels(self) -> Vector:
        """Gives, as one vector, every value through which parameters reach the likelihood."""
        return floats_of(self.declared() + self.undeclared())

    def declared(self) -> list[Any]:
        """Gives the pytree leaves of the rows' sites, where distributions keep parameters."""
        sites = (self.sites[name] for name in (*self.observed, *self.local))
        return jax.tree.leaves([[site[key] for key in ("fn", "value", "scale")] for site in sites])

    def undeclared(self) -> list[Any]:
        """Gives any other traced value that the likelihood reads, as from a closure or global."""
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
        """Says whether all of a site's observations are possible, or else it is masked out."""
        site = self.sites[name]
        inside = site["fn"].support(site["value"])
        if site["fn"].is_discrete:
            inside = inside & jnp.isfinite(site["fn"].log_prob(site["value"]))
        return jnp.all(inside | (self.log_probability(name).sum() == 0))


def floats_of(parts: list[Any]) -> Vector:
    """Joins the floating-point arrays among `parts` into one vector, and skips the others."""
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
    """Runs the function on some rows, with its latent sites set to given values.

    A latent site that is given no value is set to its prior's mean if it is unconstrained, and
    otherwise to zero on the unconstrained scale. One that belongs to the rows is then varied from
    row to row.

    Args:
        function, layout: The user's function, and how it meets the table.
        cells: The rows.
        free: Unconstrained values of latent sites, by name.
        constrained: Values on the sites' own scales, which take precedence.
        fresh: Masks, by site, of the entries to draw from their prior instead, and a key for that.

    Returns:
        The trace.

    Raises:
        InputError: If the function has a discrete latent site, a `param` or mutable site, `scan` or
            `cond`, or an observed site with no data.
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
    """Draws the observed sites afresh, and the latent ones too unless `values` gives them.

    The rows in `cells` supply the function's arguments, and `values` are on the sites' own scales.

    Returns:
        NumPyro's record of each site, by name.
    """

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
    """Lists a distribution, then the one that it wraps, and so on."""
    inner = layers_of(distribution.base_dist) if hasattr(distribution, "base_dist") else []
    return [distribution, *inner]


def is_censored(distribution: Any) -> bool:
    """Tests a distribution's class by its name, since not every NumPyro has censored ones."""
    return type(distribution).__name__.endswith("CensoredDistribution")


def _count_trials_in_integers(distribution: Any) -> None:
    """Casts trials to integers in place. NumPyro can score floats there, but not sample."""
    distribution = layers_of(distribution)[-1]
    trials = getattr(distribution, "total_count", None)
    is_count = distribution.arg_constraints.get("total_count") is constraints.nonnegative_integer
    if is_count and isinstance(trials, jax.Array):
        distribution.total_count = jnp.asarray(trials).astype(int)


class _WholePlates(numpyro.primitives.Messenger):
    """A handler that stops subsampling, and makes the rows' plates as long as the rows given."""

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
    """Lets a traced column pass through NumPy's elementwise functions.

    If it holds codes, whatever asks for its values gets each code once, so that sizes are those of
    the whole table even on one row. JAX accepts only its own tracers as indices, so the tracer is
    not wrapped. Its class is changed in place.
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
    """Gives the start of a parameter's name that marks it as a transformed value."""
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
