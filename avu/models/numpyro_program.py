"""Wraps a NumPyro function as a `Family`, with its losses, its prior and their expectations."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Float

from avu.core.arrays import (
    Array,
    Matrix,
    PerDraw,
    PerRow,
    Positions,
    Scalar,
    Vector,
    Vectors,
    small_root,
)
from avu.core.averages import gauss_hermite
from avu.core.compilation import compiled
from avu.core.errors import InputError
from avu.core.gaussian import Gaussian, IndependentNormal
from avu.core.rows import CHUNK, Affine, Rows, Scaling
from avu.models import numpyro_tracing as tracing
from avu.models.automatic import Terms, expected_terms, expected_whole, root_of
from avu.models.expectations import Moments, sum_over_chunks
from avu.models.family import Family
from avu.models.groups import MAX_LOCAL, Groups, Slopes
from avu.models.model import parameters_read, total_loss
from avu.models.numpyro_tracing import Cells, Layout, cells_of

# Chosen by hand: the width from which a hierarchy is sparse, the steps to the mode of a row's own
# latent variables, and the nodes for each of them if it has so many.
_SPARSE_ABOVE, _NEWTON_STEPS, NODES_FOR_A_ROW = 24, 8, {1: 15, 2: 7, 3: 5}
# The parts of a layout that are measured, and do not change what the function computes.
_FOUND = "centre curvature row_rank prior_rank fingerprint responses grouping own"


@dataclass(frozen=True)
class Program(Family):
    """A NumPyro function as a model over its flat, unconstrained parameters.

    The function is run on one row at a time, under `vmap`.

    Attributes:
        function: The user's code. It is None in a model that was loaded without it, since a file
            never names code to run.
        layout: How the function meets the table, and what has been measured of it.
    """

    function: Callable[..., Any] | None
    layout: Layout

    name = "numpyro"
    built_in = packaged = False

    @property
    def code(self) -> Callable[..., Any]:
        """The user's function. It raises `InputError` if the model was loaded without it."""
        if self.function is None:
            raise InputError(
                "this is a NumPyro model, and its file holds no code; name the function with "
                "--model file.py:function, when you load it"
            )
        return self.function

    @property
    def size(self) -> int:
        """The number of parameters, which does not depend on a table's width."""
        return sum(latent.size for latent in self.layout.latents)

    @property
    def lineage(self) -> str:
        return f"numpyro({', '.join(latent.name for latent in self.layout.latents)})"

    @functools.cached_property
    def ungrouped(self) -> "Program":
        found = {key: Layout._field_defaults[key] for key in _FOUND.split()}
        return Program(self.function, self.layout._replace(**found))

    @functools.cached_property
    def groups(self) -> Groups | None:
        """The shared parameters and each group's own, or None if no groups were found."""
        return Groups.of(self.layout.own, self.size) if self.layout.own else None

    @property
    def sparse(self) -> Groups | None:
        """The groups, if there are enough of them that the derivatives should be kept sparse."""
        groups = self.groups
        n_local = len(groups.shared) + groups.own.shape[1] if groups else 0
        many = self.size > max(_SPARSE_ABOVE, 2 * n_local)
        return groups if many and n_local <= MAX_LOCAL else None

    def group_of(self, rows: Rows) -> Positions:
        """Gives each row's group, from zero. A row of weight zero counts as the first group."""
        column, first = self.layout.grouping
        return np.where(rows.weight != 0, rows.x[:, column] - first, 0).astype(int)

    def tallies(self, rows: Rows) -> dict[str, tuple[int, ...]]:
        """Counts the rows with each code, keyed by the position of each column of codes."""
        tallies = {}
        for column, (first, count) in self.layout.spans.items():
            codes = rows.y if column == self.layout.width - 1 else rows.x[:, column]
            inside = codes[(codes >= first) & (codes < first + count)].astype(int) - first
            tallies[str(column)] = tuple(np.bincount(inside, None, count).tolist())
        return tallies

    def run(self, cells: Cells | None, *values: Any, **options: Any) -> tracing.Trace:
        """Calls `tracing.run` for this function, on `cells` or else on one synthetic row."""
        cells = self.layout.synthetic_row() if cells is None else cells
        return tracing.run(self.code, self.layout, cells, *values, **options)

    def trace(self, parameters: Vector, cells: Cells | None = None) -> tracing.Trace:
        """Runs the function at these flat parameters, with `cells` as for `run`."""
        return self.run(cells, self.layout.split(parameters))

    def row_terms(self, rows: Rows) -> Terms:
        """Describes the rows' loss as a sum of terms, for `expected_terms` to average."""

        def loss(at: Vector, row: Array) -> Scalar:
            if self.layout.integrated:
                return self._integrated_loss(at, row)
            return -self.layout.temperature * self.trace(at, row[None]).log_likelihood()

        def channels(at: Vector, row: Array) -> Vector:
            trace = self.trace(at, row[None])
            if not trace.local:
                return trace.channels()
            # The integral also depends on how the channels change with the row's own variables.
            others = self.layout.split(at) | {name: own + 1 for name, own in trace.local.items()}
            return jnp.concatenate([trace.channels(), self.run(row[None], others).channels()])

        return Terms(loss, channels, cells_of(rows), rows.weight, self.layout.row_rank)

    def _integrated_loss(self, parameters: Vector, row: Array) -> Scalar:
        """Gives a row's loss with its own latent variables u integrated out.

        With U(u) the row's loss minus the log prior of u, damped Newton steps find the mode m of u
        and a root R of the inverse Hessian there. Then, on Gauss-Hermite nodes z with weights v,

            loss = -log( det R sum_j v_j exp(-U(m + R z_j)) / N(z_j; 0, I) ).

        No gradient flows through m or R.

        References:
            Liu and Pierce (1994), A note on Gauss-Hermite quadrature.
        """

        def energy(at: Vector, own: jax.Array) -> Scalar:
            trace = self.run(row[None], self.layout.split(at) | unravel(own))
            return -self.layout.temperature * trace.log_likelihood() - trace.log_local_prior()

        def step(own: jax.Array, _: None) -> tuple[Any, Matrix]:
            slope = jax.grad(held)
            hessian, gradient = jax.jacfwd(lambda at: (slope(at),) * 2, has_aux=True)(own)
            root = small_root(hessian)
            trials = own - np.r_[0.25 ** np.arange(6), 0][:, None] * (root @ (gradient @ root))
            return trials[jnp.nanargmin(jax.vmap(held)(trials))], root

        fixed = jax.lax.stop_gradient(parameters)
        start, unravel = ravel_pytree(self.trace(fixed, row[None]).local)
        held = functools.partial(energy, fixed)
        mode, roots = jax.lax.scan(step, start, None, _NEWTON_STEPS)
        nodes, weights = gauss_hermite(start.size, NODES_FOR_A_ROW[start.size])
        values = jax.vmap(functools.partial(energy, parameters))(mode + nodes @ roots[-1].T)
        masses = np.log(weights) + (nodes**2 + np.log(2 * np.pi)).sum(1) / 2
        return -jax.nn.logsumexp(masses - values) - jnp.log(jnp.diagonal(roots[-1])).sum()

    def row_slopes(self, rows: Rows, points: Vectors) -> tuple[PerDraw, Vectors]:
        """Gives the rows' total loss and its gradient at each of the points."""
        return _slopes(self.ungrouped, rows, points)

    def prior_slopes(self, points: Vectors) -> tuple[PerDraw, Vectors]:
        """Gives -log p(W) and its gradient at each of the points."""
        return _slopes(self.ungrouped, None, points)

    def prior_terms(self) -> Terms:
        """Describes -log p(W) as a sum of terms, for `expected_terms` to average."""

        def term(at: Vector, i: int | slice) -> Array:
            return -self.trace(at).prior_terms()[i]

        count = jax.eval_shape(lambda: term(jnp.zeros(self.size), slice(None))).size
        return Terms(term, term, np.arange(count), np.ones(count), self.layout.prior_rank)

    def losses(self, parameters: Vector, rows: Rows) -> PerRow:
        terms = self.row_terms(rows)
        return jax.vmap(lambda row: terms.loss(parameters, row))(terms.items)

    def expected_loss(self, mean: Vector, covariance: Matrix, rows: Rows) -> Scalar:
        return self.moments(mean, covariance, rows).value

    def moments(self, mean: Vector, covariance: Matrix, rows: Rows) -> Moments:
        return self._of_rows(mean, covariance, rows, higher=False)

    def higher(self, mean: Vector, covariance: Matrix, rows: Rows) -> Any:
        return self._of_rows(mean, covariance, rows, higher=True)

    def _sparsely(self, slopes: Slopes, mean: Vector, covariance: Matrix, higher: bool) -> Any:
        groups = self.sparse
        assert groups
        root = jax.vmap(root_of)(groups.blocks(jnp.asarray(covariance)))
        if higher:
            return groups.higher(slopes, mean, root)
        value, gradient, hessian, _ = groups.expected(slopes, mean, root, False)
        return Moments(value, gradient, groups.dense(hessian))

    def _of_rows(self, mean: Vector, covariance: Matrix, rows: Rows, higher: bool) -> Any:
        if self.sparse:
            slopes = functools.partial(self.row_slopes, rows)
            return self._sparsely(slopes, mean, covariance, higher)

        def of(chunk: Rows) -> Any:
            found = expected_terms(self.row_terms(chunk), mean, covariance)
            return found.higher if higher else found.moments

        # The chunks are short, since padding with rows is costly here.
        size = CHUNK if self.layout.row_rank is None else 16 if len(rows.y) <= 128 else 128
        return sum_over_chunks(of, rows, size)

    def prior(
        self, n_columns: int = 0, scale: float = 1.0, intercept_scale: float | None = None
    ) -> IndependentNormal:
        """Gives independent normals near the function's prior. The arguments are ignored."""
        return IndependentNormal(np.array(self.layout.centre), np.array(self.layout.curvature))

    def log_prior(self, prior: Gaussian | None, parameters: Vector) -> Scalar:
        return self.trace(parameters).prior_terms().sum()

    def with_penalty(self, data: Any, mean: Vector, covariance: Matrix) -> Any:
        """Adds to the rows' expectations those of -log p(W), less its Gaussian part's.

        The Gaussian part is `prior()`, which the learner accounts for in closed form.
        """
        part, higher = self.prior().dense(), not isinstance(data, Moments)
        if self.layout.prior_rank == 0:  # the Gaussian part is all of it, up to a constant
            constant = part.log_normaliser - self.log_prior(None, part.mean)
            return data if higher else data._replace(value=data.value + constant)
        if self.sparse:
            own = self._sparsely(self.prior_slopes, mean, covariance, higher)
        else:
            if self.layout.prior_rank is None:
                found = expected_whole(lambda at: -self.log_prior(None, at), mean, covariance)
            else:
                found = expected_terms(self.prior_terms(), mean, covariance)
            own = found.higher if higher else found.moments
        if higher:
            return data.plus(own)
        spread = 0.5 * jnp.vdot(part.precision, covariance)
        gaussian = Moments(spread - part.log_density(mean), -part.score(mean), part.precision)
        return jax.tree.map(lambda a, b, c: a + b - c, data, own, gaussian)

    def n_parameters(self, n_columns: int) -> int:
        return self.size

    def n_nonzero_third_sums(self, rows: Rows) -> int:
        """Counts the distinct entries of the rows' third derivative that can be nonzero.

        Three parameters have such an entry only if some row depends on them all.
        """
        if groups := self.sparse:
            (k, b), g = groups.own.shape, len(groups.shared)
            return k * math.comb(g + b + 2, 3) - (k - 1) * math.comb(g + 2, 3)
        point = nearby(self.layout.centre, 0)
        reads = np.unique(parameters_read(self, rows.padded(), point), axis=0)
        laters = (reads[reads[:, first], first:] * 1.0 for first in range(reads.shape[1]))
        return sum(int(np.count_nonzero(np.triu(later.T @ later))) for later in laters)

    def discrete_sites(self) -> list[bool]:
        """Says of each observed site whether it is discrete. A `factor` is left out."""
        found = list[bool]()

        def look(point: Vector) -> None:
            for site in map(self.trace(point).sites.get, self.layout.observed):
                if site and jnp.size(site["value"]):
                    found.append(site["fn"].is_discrete)

        jax.eval_shape(look, np.zeros(self.size))
        return found

    def parameter_names(self, columns: list[str], classes: list[str]) -> list[str]:
        return [name for latent in self.layout.latents for name in latent.names]

    def initial_mean(self, rows: Rows) -> Float[jax.Array, " d"]:
        return jnp.array(self.layout.centre)

    def anchors(self, n_columns: int) -> Vector:
        """Marks the constrained parameters, such as scales, or else the first parameter."""
        latents = self.layout.latents
        mask = np.concatenate([np.full(part.size, float(bool(part.prefix))) for part in latents])
        return mask if mask.any() else np.eye(len(mask))[0]

    def reparametrisation(self, scaling: Scaling) -> Affine:
        return Affine(np.eye(self.size), np.zeros(self.size))

    def named(self, parameters: Vectors) -> dict[str, Array]:
        """Converts flat parameters to the constrained value of each latent site, by name.

        Deterministic sites that do not depend on the rows are included. Leading axes are kept.
        """
        draws = parameters.reshape(-1, parameters.shape[-1])
        values = jax.device_get(_constrained(self.ungrouped, draws))
        order, stack = [*self.variable_shapes(), *self.layout.derived], parameters.shape[:-1]
        return {name: values[name].reshape(stack + values[name].shape[1:]) for name in order}

    def flattened(self, variables: Mapping[str, Array]) -> Vectors:
        """Undoes `named`, for the latent sites' values with leading (chain, draw) axes."""
        return np.asarray(_unconstrained(self.ungrouped, dict(variables)))

    def variable_shapes(self) -> dict[str, tuple[int, ...]]:
        """Gives the shape of each latent site's constrained value, by name."""
        return {latent.name: latent.shape for latent in self.layout.latents}


def nearby(centre: Vector | tuple[float, ...], seed: int) -> Vector:
    """Gives a random point close to `centre`, at which nothing should cancel by symmetry."""
    return np.add(centre, 0.01 * np.random.default_rng(seed).standard_normal(len(centre)))


@compiled(0)
def _slopes(model: Program, rows: Rows | None, points: Vectors) -> tuple[PerDraw, Vectors]:
    """Gives the rows' loss, or with no rows -log p(W), and its gradient at each point."""

    def loss(point: Vector) -> Scalar:
        return -model.log_prior(None, point) if rows is None else total_loss(model, rows, point)

    size = len(points) if rows is None else max(1, 2**16 // len(rows.y))
    return jax.lax.map(jax.value_and_grad(loss), points, batch_size=size)


@compiled(0)
def _constrained(model: Program, draws: Vectors) -> dict[str, Array]:
    def of(draw: Vector) -> dict[str, Array]:
        trace = model.trace(draw)
        return trace.values([*trace.free, *model.layout.derived])

    return jax.vmap(of)(draws)


@compiled(0)
def _unconstrained(model: Program, variables: dict[str, Array]) -> Vectors:
    def of(values: dict[str, Array]) -> Array:
        return model.run(None, constrained=values).parameters()

    return jax.vmap(jax.vmap(of))(variables)
