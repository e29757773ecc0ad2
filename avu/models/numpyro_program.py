"""A NumPyro function as a `Model`, and what it predicts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from avu.core.arrays import Array
from avu.core.gaussian import Gaussian
from avu.core.rows import CHUNK, Affine, Rows, Scaling
from avu.errors import InputError
from avu.models import numpyro_tracing as tracing
from avu.models.automatic import Expected, Terms, expected_terms, expected_whole
from avu.models.model import Higher, Model, Moments, sum_over_chunks
from avu.models.numpyro_tracing import Layout, cells_of
from avu.runtime.compilation import compiled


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

    def trace(self, parameters: Array, cells: Array | None = None) -> tracing.Trace:
        cells = self.layout.made_up_row() if cells is None else cells
        return tracing.run(self.code, self.layout, cells, self.layout.split(parameters))

    def row_terms(self, rows: Rows) -> Terms:
        return Terms(
            lambda at, row: -self.layout.temperature * self.trace(at, row[None]).log_likelihood(),
            lambda at, row: self.trace(at, row[None]).channels(),
            cells_of(rows),
            rows.weight,
            self.layout.row_rank,
        )

    def prior_terms(self) -> Terms:
        def terms(at: Array) -> Array:
            return -self.trace(at).prior_terms()

        count = jax.eval_shape(terms, jnp.zeros(self.n_parameters(0))).size
        return Terms(
            lambda at, i: terms(at)[i],
            lambda at, i: terms(at)[i][None],
            np.arange(count),
            np.ones(count),
            self.layout.prior_rank,
        )

    def losses(self, parameters: Array, rows: Rows) -> Array:
        terms = self.row_terms(rows)
        return jax.vmap(lambda row: terms.loss(parameters, row))(terms.items)

    def expected_loss(self, mean: Array, covariance: Array, rows: Rows) -> Array:
        return self.moments(mean, covariance, rows).value

    def moments(self, mean: Array, covariance: Array, rows: Rows) -> Moments:
        return self._expected(lambda found: found.moments, mean, covariance, rows)

    def higher(self, mean: Array, covariance: Array, rows: Rows) -> Higher:
        return self._expected(lambda found: found.higher, mean, covariance, rows)

    def _expected(
        self, part: Callable[[Expected], Any], mean: Array, covariance: Array, rows: Rows
    ) -> Any:
        """A row is costly here, so the chunks are short and little padding is computed."""
        size = CHUNK if self.layout.row_rank is None else 16 if len(rows.y) <= 128 else 128
        return sum_over_chunks(
            lambda chunk: part(expected_terms(self.row_terms(chunk), mean, covariance)), rows, size
        )

    def prior(self, n_columns: int = 0, scale: float = 1.0) -> Gaussian:
        return Gaussian(np.array(self.layout.centre), np.diag(self.layout.curvature))

    def log_prior(self, prior: Gaussian | None, parameters: Array) -> Array:
        return self.trace(parameters).prior_terms().sum()

    def with_penalty(self, data: Any, mean: Array, covariance: Array) -> Any:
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
        reads = np.unique(_parameters_read(self, rows.padded()), axis=0)
        laters = (reads[reads[:, first], first:] * 1.0 for first in range(reads.shape[1]))
        return sum(int(np.count_nonzero(np.triu(later.T @ later))) for later in laters)

    def discrete_sites(self) -> list[bool]:
        """Whether each observed site gives a probability. A `factor` is left out, as unknown."""
        sites = map(self.trace(jnp.array(self.layout.centre)).sites.get, self.layout.observed)
        return [site["fn"].is_discrete for site in sites if site and jnp.size(site["value"])]

    def parameter_names(self, columns: list[str], classes: list[str]) -> list[str]:
        return [name for latent in self.layout.latents for name in latent.names]

    def initial_mean(self, rows: Rows) -> Array:
        return jnp.array(self.layout.centre)

    def anchors(self, n_columns: int) -> Array:
        """The scales, or else the first parameter."""
        latents = self.layout.latents
        mask = np.concatenate([np.full(part.size, float(bool(part.prefix))) for part in latents])
        return mask if mask.any() else np.eye(len(mask))[0]

    def reparametrisation(self, scaling: Scaling) -> Affine:
        return Affine(np.eye(self.n_parameters(0)), np.zeros(self.n_parameters(0)))

    def named(self, parameters: Array) -> dict[str, Array]:
        values = jax.device_get(_constrained(self, parameters.reshape(-1, parameters.shape[-1])))
        order = [*(latent.name for latent in self.layout.latents), *self.layout.derived]
        return {
            name: np.reshape(values[name], parameters.shape[:-1] + values[name].shape[1:])
            for name in order
        }

    def flattened(self, variables: Mapping[str, Array]) -> Array:
        return np.asarray(_unconstrained(self, dict(variables)))

    def variable_shapes(self) -> dict[str, tuple[int, ...]]:
        return {latent.name: latent.shape for latent in self.layout.latents}


@compiled(0)
def _parameters_read(model: Program, rows: Rows) -> Array:
    """A mask for each row. At a random point, no slope is zero by chance."""
    terms, centre = model.row_terms(rows), np.array(model.layout.centre)
    point = centre + 0.01 * np.random.default_rng(0).standard_normal(centre.size)
    return jax.vmap(lambda row: jax.grad(terms.loss)(point, row) != 0)(terms.items)


@compiled(0)
def _constrained(model: Program, draws: Array) -> dict[str, Array]:
    def of(draw: Array) -> dict[str, Array]:
        trace = model.trace(draw)
        return {name: trace.sites[name]["value"] for name in (*trace.free, *model.layout.derived)}

    return jax.vmap(of)(draws)


@compiled(0)
def _unconstrained(model: Program, variables: dict[str, Array]) -> Array:
    def of(values: dict[str, Array]) -> Array:
        trace = tracing.run(model.code, model.layout, model.layout.made_up_row(), None, values)
        return jnp.concatenate([free.ravel() for free in trace.free.values()])

    return jax.vmap(jax.vmap(of))(variables)


_PIECE = 512


def predict_sites(model: Program, draws: Array, rows: Rows, level: float) -> dict[str, Array]:
    """For each observed site, its mean with an interval, and an interval for a new outcome."""
    tails, pieces = [(1 - level) / 2, (1 + level) / 2], []
    for start in range(0, max(1, len(rows.y)), _PIECE):
        piece = rows.take(slice(start, start + _PIECE))
        try:
            sites = jax.device_get(_means_and_outcomes(model, piece.padded(), draws))
        except (NotImplementedError, TypeError) as error:
            raise InputError(
                "predict needs observed sites that can be sampled, with one value for each row"
            ) from error
        columns: dict[str, Array] = {}
        for site, (means, outcomes) in sites.items():
            parts = [
                means.mean(0),
                *np.quantile(means, tails, axis=0),
                *np.quantile(outcomes, tails, axis=0, method="inverted_cdf"),
            ]
            prefix = f"{site}:" if len(sites) > 1 else ""
            names = ("mean", "lower", "upper", "outcome_lower", "outcome_upper")
            columns |= {
                prefix + name: part[: len(piece.y)] for name, part in zip(names, parts, strict=True)
            }
        pieces.append(columns)
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}


@compiled(0)
def _means_and_outcomes(model: Program, rows: Rows, draws: Array) -> dict[str, tuple[Array, Array]]:
    cells = cells_of(rows)

    def of(draw: Array, key: Array) -> dict[str, tuple[Array, Array]]:
        trace = model.trace(draw)
        values = {name: trace.sites[name]["value"] for name in trace.free}
        sites = tracing.simulate(model.code, model.layout, cells, key, values)
        return {
            name: tuple(
                jnp.reshape(part, len(cells)).astype(float)
                for part in (sites[name]["fn"].mean, sites[name]["value"])
            )
            for name in model.layout.observed
        }

    return jax.vmap(of)(draws, jax.random.split(jax.random.key(0), len(draws)))
