"""Training tables for a NumPyro model, drawn from its own prior predictive distribution."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from avu.core.arrays import Design, PerRow, Positions, Vector
from avu.core.compilation import compiled
from avu.core.errors import InputError
from avu.core.gaussian import Gaussian
from avu.core.rows import ABSENT, Rows
from avu.models import numpyro_tracing as tracing
from avu.models.family import Family
from avu.models.numpyro_program import Program
from avu.models.numpyro_tracing import Argument
from avu.research.training.simulation import Problem, Shape, Source


@dataclass(frozen=True)
class PriorPredictive(Source):
    """The covariates are simulated too. Of the user's table, only an outline is used: each
    column's kind, and its mean, spread and range to one significant digit.
    """

    outline: Float[np.ndarray, "4 c"]  # each column's mean, spread, least and greatest
    whole: Bool[np.ndarray, " c"]

    @classmethod
    def like(cls, rows: Rows) -> "PriorPredictive":
        """Takes the outline of a user's table, and keeps none of its rows."""
        cells = np.ma.masked_equal(rows.cells, ABSENT)
        outline = np.ma.stack([cells.mean(0), cells.std(0), cells.min(0), cells.max(0)]).filled(0.0)
        whole = (cells == np.rint(cells)).all(0).filled(False)
        rounded = np.vectorize(lambda value: float(f"{value:.0e}"))(outline)
        # The range of an index must stay exact.
        rounded[2:, whole] = outline[2:, whole]
        return cls(rounded, whole)

    def n_columns(self, model: Family, shape: Shape) -> int:
        """Returns the width of the user's table, without its target."""
        return len(self.whole) - 1

    def draw(self, rng: np.random.Generator, model: Family, shape: Shape) -> Problem:
        """Simulates covariates, draws parameters from the prior, and draws targets given both."""
        assert isinstance(model, Program)
        cells = self._covariates(rng, model.layout.arguments, shape.rows)
        key = jax.random.key(rng.integers(2**31))
        try:
            observed, truth = jax.device_get(_draw(model, cells, key))
        except (NotImplementedError, TypeError) as error:
            raise InputError(
                "training draws from the prior predictive, so every site needs a proper "
                "distribution that can be sampled, and each observed site one value for each row"
            ) from error
        for name, values in observed.items():
            cells[:, _column_of(model, name)] = values
        n = int(rng.integers(-(-3 * shape.rows // 4), shape.rows + 1))
        rows = Rows.of(cells[:n, :-1], cells[:n, -1])
        # Starting at the parameters that made the table saves most of a fit's passes.
        start = jax.device_get(_start(model, rows.padded(shape.rows), truth))
        return Problem(rows, 1.0, False, start)

    def _covariates(
        self, rng: np.random.Generator, arguments: tuple[Argument, ...], n: int
    ) -> np.ndarray:
        mean, spread, least, greatest = self.outline
        cells = rng.normal(mean, spread, (n, len(mean))).clip(least, greatest)
        cells = np.where(self.whole, np.rint(cells), cells)
        coins = self.whole & (least == 0) & (greatest == 1)
        cells[:, coins] = rng.random((n, coins.sum())) < mean[coins]
        for part in arguments:
            if part.kind == "level":
                count = part.stop - part.start
                cells[:, part.start : part.stop] = np.eye(count)[_uneven(rng, count, n)]
            elif part.kind in ("whole", "code") and not coins[part.start]:
                count = int(greatest[part.start] - least[part.start]) + 1
                cells[:, part.start] = least[part.start] + _uneven(rng, count, n)
        return cells


def _uneven(rng: np.random.Generator, count: int, n: int) -> Positions:
    """Codes for groups of unequal size."""
    sizes = rng.lognormal(0, rng.uniform(0.3, 1.4), count)
    return rng.choice(count, n, p=sizes / sizes.sum())


def _column_of(model: Program, site: str) -> int:
    layout = model.layout
    for part in (*layout.conditioned, *layout.arguments):
        if part.name == site:
            return part.start
    if len(layout.observed) > 1:
        raise InputError(f"to simulate the site {site!r}, name it like the column that it observes")
    return layout.width - 1


@compiled(0)
def _draw(model: Program, cells: Design, key: jax.Array) -> tuple[dict[str, PerRow], Vector]:
    """Each observed site's values, and the parameters that they were drawn with."""
    layout = model.layout
    sites = tracing.simulate(model.code, layout, cells, key)
    values = {name: site["value"] for name, site in sites.items()}
    observed = {name: values[name].reshape(len(cells)) for name in layout.observed}
    return observed, model.run(cells, constrained=values).parameters()


@compiled(0)
def _start(model: Program, rows: Rows, truth: Vector) -> Gaussian:
    """The outer product of the rows' gradients stands in for their Hessian."""
    slopes = jax.jacfwd(model.losses)(truth, rows)
    hessian = slopes.T @ (rows.weight[:, None] * slopes)
    return Gaussian(truth, jnp.diag(1 + jnp.array(model.layout.curvature)) + hessian)
