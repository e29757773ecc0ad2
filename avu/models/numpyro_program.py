"""A NumPyro function as a `Model`, and what it predicts."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from avu.core.arrays import Array, Matrix, PerRow, Scalar, Vector, Vectors
from avu.core.gaussian import Gaussian
from avu.core.rows import CHUNK, Affine, Rows, Scaling
from avu.errors import InputError
from avu.models import numpyro_tracing as tracing
from avu.models.automatic import Expected, Terms, expected_terms, expected_whole
from avu.models.model import Higher, Model, Moments, parameters_read, sum_over_chunks
from avu.models.numpyro_tracing import Cells, Layout, cells_of
from avu.runtime.compilation import compiled

# Rows predicted at a time, chosen by hand: each holds a mean and an outcome for every draw.
_PIECE = 512
_PREDICTED = ("mean", "lower", "upper", "outcome_lower", "outcome_upper")


@dataclass(frozen=True)
class Program(Model):
    """The function is run on one row at a time, under `vmap`.

    `function` is None in a model that was loaded without it. A file never names code to run.
    """

    function: Callable[..., Any] | None
    layout: Layout

    name = "numpyro"
    built_in = packaged = False

    @property
    def code(self) -> Callable[..., Any]:
        if self.function is None:
            raise InputError(
                "this is a NumPyro model, and its file holds no code; name the function with "
                "--model file.py:function, or with avu.load(path, model=...)"
            )
        return self.function

    @property
    def lineage(self) -> str:
        return f"numpyro({', '.join(latent.name for latent in self.layout.latents)})"

    def trace(self, parameters: Vector, cells: Cells | None = None) -> tracing.Trace:
        cells = self.layout.made_up_row() if cells is None else cells
        return tracing.run(self.code, self.layout, cells, self.layout.split(parameters))

    def row_terms(self, rows: Rows) -> Terms:
        def loss(at: Vector, row: Array) -> Scalar:
            return -self.layout.temperature * self.trace(at, row[None]).log_likelihood()

        def channels(at: Vector, row: Array) -> Vector:
            return self.trace(at, row[None]).channels()

        return Terms(loss, channels, cells_of(rows), rows.weight, self.layout.row_rank)

    def prior_terms(self) -> Terms:
        def term(at: Vector, i: int | slice) -> Array:
            return -self.trace(at).prior_terms()[i]

        count = jax.eval_shape(lambda: term(jnp.zeros(self.n_parameters(0)), slice(None))).size
        return Terms(term, term, np.arange(count), np.ones(count), self.layout.prior_rank)

    def losses(self, parameters: Vector, rows: Rows) -> PerRow:
        terms = self.row_terms(rows)
        return jax.vmap(lambda row: terms.loss(parameters, row))(terms.items)

    def expected_loss(self, mean: Vector, covariance: Matrix, rows: Rows) -> Scalar:
        return self.moments(mean, covariance, rows).value

    def moments(self, mean: Vector, covariance: Matrix, rows: Rows) -> Moments:
        return self._expected(lambda found: found.moments, mean, covariance, rows)

    def higher(self, mean: Vector, covariance: Matrix, rows: Rows) -> Higher:
        return self._expected(lambda found: found.higher, mean, covariance, rows)

    def _expected(
        self, part: Callable[[Expected], Any], mean: Vector, covariance: Matrix, rows: Rows
    ) -> Any:
        """A row is costly here, so the chunks are short and little padding is computed."""
        size = CHUNK if self.layout.row_rank is None else 16 if len(rows.y) <= 128 else 128
        return sum_over_chunks(
            lambda chunk: part(expected_terms(self.row_terms(chunk), mean, covariance)), rows, size
        )

    def prior(self, n_columns: int = 0, scale: float = 1.0) -> Gaussian:
        return Gaussian(np.array(self.layout.centre), np.diag(self.layout.curvature))

    def log_prior(self, prior: Gaussian | None, parameters: Vector) -> Scalar:
        return self.trace(parameters).prior_terms().sum()

    def with_penalty(self, data: Any, mean: Vector, covariance: Matrix) -> Any:
        if self.layout.prior_rank == 0:  # the Gaussian part is all of it, up to a constant
            constant = self.prior().log_normaliser - self.log_prior(None, self.prior().mean)
            return data if isinstance(data, Higher) else data._replace(value=data.value + constant)
        if self.layout.prior_rank is None:
            own = expected_whole(lambda at: -self.log_prior(None, at), mean, covariance)
        else:
            own = expected_terms(self.prior_terms(), mean, covariance)
        if isinstance(data, Higher):
            return jax.tree.map(jnp.add, data, own.higher)
        part = self.prior()
        spread = 0.5 * jnp.vdot(part.precision, covariance)
        gaussian = Moments(
            spread - part.log_density(mean), part.precision @ (mean - part.mean), part.precision
        )
        return jax.tree.map(lambda a, b, c: a + b - c, data, own.moments, gaussian)

    def n_parameters(self, n_columns: int) -> int:
        return sum(latent.size for latent in self.layout.latents)

    def n_nonzero_third_sums(self, rows: Rows) -> int:
        """Three parameters have a sum only if some row reads them all."""
        point = nearby(np.array(self.layout.centre), 0)
        reads = np.unique(parameters_read(self, rows.padded(), point), axis=0)
        laters = (reads[reads[:, first], first:] * 1.0 for first in range(reads.shape[1]))
        return sum(int(np.count_nonzero(np.triu(later.T @ later))) for later in laters)

    def discrete_sites(self) -> list[bool]:
        """Whether each observed site gives a probability. A `factor` is left out, as unknown."""
        sites = map(self.trace(jnp.array(self.layout.centre)).sites.get, self.layout.observed)
        return [site["fn"].is_discrete for site in sites if site and jnp.size(site["value"])]

    def parameter_names(self, columns: list[str], classes: list[str]) -> list[str]:
        return [name for latent in self.layout.latents for name in latent.names]

    def initial_mean(self, rows: Rows) -> Float[jax.Array, " d"]:
        return jnp.array(self.layout.centre)

    def anchors(self, n_columns: int) -> Vector:
        """The scales, or else the first parameter."""
        latents = self.layout.latents
        mask = np.concatenate([np.full(part.size, float(bool(part.prefix))) for part in latents])
        return mask if mask.any() else np.eye(len(mask))[0]

    def reparametrisation(self, scaling: Scaling) -> Affine:
        return Affine(np.eye(self.n_parameters(0)), np.zeros(self.n_parameters(0)))

    def named(self, parameters: Vectors) -> dict[str, Array]:
        values = jax.device_get(_constrained(self, parameters.reshape(-1, parameters.shape[-1])))
        order, stack = [*self.variable_shapes(), *self.layout.derived], parameters.shape[:-1]
        return {name: values[name].reshape(stack + values[name].shape[1:]) for name in order}

    def flattened(self, variables: Mapping[str, Array]) -> Vectors:
        return np.asarray(_unconstrained(self, dict(variables)))

    def variable_shapes(self) -> dict[str, tuple[int, ...]]:
        return {latent.name: latent.shape for latent in self.layout.latents}


def nearby(centre: Vector, seed: int) -> Vector:
    """A point at which nothing cancels by chance."""
    return centre + 0.01 * np.random.default_rng(seed).standard_normal(len(centre))


@compiled(0)
def _constrained(model: Program, draws: Vectors) -> dict[str, Array]:
    def of(draw: Vector) -> dict[str, Array]:
        trace = model.trace(draw)
        return {name: trace.sites[name]["value"] for name in (*trace.free, *model.layout.derived)}

    return jax.vmap(of)(draws)


@compiled(0)
def _unconstrained(model: Program, variables: dict[str, Array]) -> Vectors:
    def of(values: dict[str, Array]) -> Array:
        trace = tracing.run(model.code, model.layout, model.layout.made_up_row(), None, values)
        return jnp.concatenate([free.ravel() for free in trace.free.values()])

    return jax.vmap(jax.vmap(of))(variables)


def predict_sites(model: Program, draws: Vectors, rows: Rows, level: float) -> dict[str, Array]:
    """For each observed site, its mean with an interval, and an interval for a new outcome."""
    tails, columns = [(1 - level) / 2, (1 + level) / 2], defaultdict(list)
    for start in range(0, max(1, len(rows.y)), _PIECE):
        piece = rows.take(slice(start, start + _PIECE))
        try:
            sites = jax.device_get(_means_and_outcomes(model, piece.padded(), draws))
        except (NotImplementedError, TypeError) as error:
            raise InputError(
                "predict needs observed sites that can be sampled, with one value for each row"
            ) from error
        for site, (means, outcomes) in sites.items():
            of_mean = np.quantile(means, tails, axis=0)
            of_outcome = np.quantile(outcomes, tails, axis=0, method="inverted_cdf")
            for name, part in zip(_PREDICTED, (means.mean(0), *of_mean, *of_outcome), strict=True):
                columns[f"{site}:{name}" if len(sites) > 1 else name].append(part[: len(piece.y)])
    return {name: np.concatenate(parts) for name, parts in columns.items()}


@compiled(0)
def _means_and_outcomes(model: Program, rows: Rows, draws: Vectors) -> dict[str, list[Array]]:
    cells = cells_of(rows)

    def of(draw: Vector, key: jax.Array) -> dict[str, list[Array]]:
        trace = model.trace(draw)
        values = {name: trace.sites[name]["value"] for name in trace.free}
        sites = tracing.simulate(model.code, model.layout, cells, key, values)
        pairs = {name: [sites[name]["fn"].mean, sites[name]["value"]] for name in trace.observed}
        return jax.tree.map(lambda part: jnp.reshape(part, len(cells)).astype(float), pairs)

    return jax.vmap(of)(draws, jax.random.split(jax.random.key(0), len(draws)))
