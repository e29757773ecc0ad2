"""A regression with group effects, as a small model in which each group is one row."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag
from jaxtyping import Float

from avu.core.arrays import Array, Design, Matrix, PerRow, Scalar, Vector
from avu.core.rows import Affine, Rows, Scaling
from avu.models.automatic import Expected
from avu.models.expectations import DenseThirdOrder, Moments
from avu.models.family import Family
from avu.models.linear import HALF_LOG_TWO_PI, Linear
from avu.models.mixed.averaging import averaged, rule_of_scales
from avu.models.mixed.elimination import Nesting
from avu.models.mixed.factors import Factor
from avu.models.mixed.quadrature import Integral, Integrand


class Known(NamedTuple):
    """What `Rows.known` holds for a mixed model, side by side in this order.

    Attributes:
        counts: How many times each row occurs within its group.
        trials: A binomial's number of trials.
        codes: For each factor, the row's group.
        z: For each factor, the columns that its effects multiply.
    """

    counts: PerRow
    trials: PerRow
    codes: Design
    z: list[Design]

    def packed(self) -> Design:
        return np.column_stack([self.counts, self.trials, self.codes, *self.z])


@dataclass(frozen=True)
class Mixed(Family):
    """A linear or generalised linear model whose predictor is x.b plus z.u for each factor.

    The parameters are the fixed effects b and then the scales: those of each factor, and last a
    linear model's log sigma. The effects u are integrated out, so the loss is a sum over the
    outermost groups.

    The rows of a group must be adjacent, and their weights add up to 1 for each outermost group, or
    to -1 for one that joins. A row of weight zero is absent from its group.

    Attributes:
        base: The model of a row, given its predictor.
        factors: The grouping factors.
        integrated: The places among those of a chain of nested factors, from the innermost. Any
            other factor is crossed with them. Its effects are kept, and are part of the offset.
        n_groups: If given, a limit that saves work. See `Nesting`.
        rough: Whether averages over the scales take only a few nodes.

    References:
        Bates, Maechler, Bolker and Walker (2015), Fitting linear mixed-effects models using lme4.
    """

    base: Any
    factors: tuple[Factor, ...]
    integrated: tuple[int, ...]
    n_groups: int | None = None
    rough: bool = False

    unit = "groups"

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"mixed {self.base.name}"

    @property
    def target(self) -> Any:  # type: ignore[override]
        return self.base.target

    @property
    def scales_target(self) -> bool:  # type: ignore[override]
        """True for a linear model, and for no other."""
        return isinstance(self.base, Linear)

    # The parameters.

    @property
    def kept(self) -> list[int]:
        """The places of the factors whose effects are not integrated out."""
        return [i for i in range(len(self.factors)) if i not in self.integrated]

    def kept_effects(self, values: Vector, levels: tuple[int, ...]) -> dict[int, Matrix]:
        """Splits a vector of kept effects by factor, with a line for each of so many levels."""
        effects, start = {}, 0
        for i, count in zip(self.kept, levels, strict=True):
            stop = start + count * self.factors[i].size
            effects[i], start = values[start:stop].reshape(count, -1), stop
        return effects

    @property
    def spans(self) -> list[slice]:
        """Where each factor's parameters lie among the scales."""
        ends = itertools.accumulate((factor.n_scales for factor in self.factors), initial=0)
        return list(itertools.starmap(slice, itertools.pairwise(ends)))

    @property
    def of_kept(self) -> np.ndarray:
        """Marks the scales of the kept factors, which no row reads."""
        marks = [np.full(own.n_scales, i in self.kept) for i, own in enumerate(self.factors)]
        return np.concatenate([*marks, np.zeros(int(self.scales_target), bool)])

    @property
    def log_sds(self) -> np.ndarray:
        """Marks with 1 the scales that are the logs of the effects' standard deviations."""
        marks = [np.arange(factor.n_scales) < factor.size for factor in self.factors]
        return np.concatenate([*marks, np.zeros(int(self.scales_target))])

    def n_parameters(self, n_columns: int) -> int:
        return n_columns + len(self.log_sds)

    def parameter_names(self, columns: list[str], classes: list[str]) -> list[str]:
        scales = [name for factor in self.factors for name in factor.scale_names]
        return [*columns, *scales, *["log_sigma"] * self.scales_target]

    def natural(self, scales: np.ndarray) -> dict[str, np.ndarray]:
        """Gives standard deviations and correlations by name, for draws of the scales."""
        parts = [f.natural(scales[:, at]) for f, at in zip(self.factors, self.spans, strict=True)]
        parts += [{"sigma": np.exp(scales[:, -1])}] * self.scales_target
        return {name: values for part in parts for name, values in part.items()}

    def root(self, scales: Vector, place: int) -> Matrix:
        """Gives the Cholesky factor of the covariance of one factor's effects."""
        return self.factors[place].root(scales[self.spans[place]])

    def anchors(self, n_columns: int) -> Vector:
        return np.eye(self.n_parameters(n_columns))[-1 if self.scales_target else 0]

    def reparametrisation(self, scaling: Scaling) -> Affine:
        p, plain = len(scaling.scale) - 1, self.base.reparametrisation(scaling)
        matrix, shift = np.eye(size := self.n_parameters(p)), np.zeros(size)
        matrix[:p, :p], shift[:p] = plain.matrix[:p, :p], plain.shift[:p]
        if self.scales_target:
            shift[p:] = np.append(self.log_sds[:-1], 1) * plain.shift[-1]
        return Affine(matrix, shift)

    def initial_mean(self, rows: Rows) -> Float[jax.Array, " d"]:
        p, plain = rows.x.shape[1], self.base.initial_mean(rows)
        squares = [rows.weight @ z**2 / rows.weight.sum() for z in self.known(rows).z]
        return self._start(plain[:p], plain[p:], squares)

    def _start(self, fixed: Vector, log_sigma: Vector, squares: list[Vector]) -> Any:
        """Shares a plain regression's noise among effects whose columns have these mean squares."""
        log_sigma, scales = log_sigma - 0.5, []
        for factor, own in zip(self.factors, squares, strict=True):
            log_sds = log_sigma.sum() - 0.3 - jnp.log(jnp.where(own > 0, own, 1.0)) / 2
            scales += [log_sds, jnp.zeros(len(factor.pairs))]
        return jnp.concatenate([fixed, *scales, log_sigma])

    # The loss.

    def known(self, rows: Rows) -> Known:
        """Unpacks `rows.known`."""
        known: Any = rows.known
        start = 2 + len(self.factors)
        ends = itertools.accumulate((factor.size for factor in self.factors), initial=start)
        z = [known[:, slice(*at)] for at in itertools.pairwise(ends)]
        return Known(known[:, 0] * (rows.weight != 0), known[:, 1], known[:, 2:start], z)

    def nesting(self, rows: Rows) -> Nesting:
        codes = self.known(rows).codes[:, np.array(self.integrated)]
        widths = [self.factors[i].size for i in self.integrated]
        return Nesting(codes, widths, rows.weight, self.n_groups)

    def integrand(
        self, predictor: PerRow, scales: Vector, rows: Rows, groups: Nesting
    ) -> Integrand:
        """Gives the rows' likelihood as a function of the integrated effects.

        Args:
            predictor: The rest of each row's predictor, with its offset.
            scales: The parameters after the fixed effects.
            rows, groups: The rows, and their `nesting`.
        """
        known = self.known(rows)
        column = rows._replace(known=known.trials).each(lambda part: part[:, None])

        def loss(at: Array) -> Array:
            if self.scales_target:
                own = ((column.y - at) * jnp.exp(-scales[-1])) ** 2 / 2
                return known.counts[:, None] * (own + scales[-1] + HALF_LOG_TWO_PI)
            # An absent row must not overflow: zero times infinity is NaN.
            at = jnp.where(column.weight != 0, at, 0.0)
            return known.counts[:, None] * self.base.link_loss(self.base.targets(column), at)

        z = jnp.hstack([known.z[i] @ self.root(scales, i) for i in self.integrated])
        return Integrand(loss, predictor, z, groups, self.scales_target)

    def losses(self, parameters: Vector, rows: Rows) -> PerRow:
        """Gives each row its whole group's loss, so that the weighted sum counts a group once."""
        p, groups = rows.x.shape[1], self.nesting(rows)
        predictor, scales = rows.x @ parameters[:p] + rows.offset, parameters[p:]
        if self.scales_target:
            residual = (rows.y - predictor)[:, None]
            lines = self._elimination(rows, groups, residual)(scales)
            counts = self.known(rows).counts
            losses: Array = jnp.zeros(groups.size)
            for depth in range(len(groups.widths)):
                own = [line for line, at in zip(lines, groups.depths, strict=True) if at == depth]
                losses += sum(jnp.log(line[0]) - line[-1] ** 2 / 2 for line in own)
                losses = groups.outwards(losses, depth)
            squares = (residual[:, 0] * jnp.exp(-scales[-1])) ** 2 / 2
            losses += groups.summed(counts * (squares + scales[-1] + HALF_LOG_TWO_PI), -1)
        else:
            losses = Integral(self.integrand(predictor, scales, rows, groups)).losses
        sizes = jnp.where(groups.weights != 0, jnp.abs(groups.weights), 1.0)
        return (losses / sizes)[groups.of_rows[-1]]

    def expected_loss(self, mean: Vector, covariance: Matrix, rows: Rows) -> Scalar:
        return self.moments(mean, covariance, rows).value

    def moments(self, mean: Vector, covariance: Matrix, rows: Rows) -> Moments:
        return self._expected(mean, covariance, rows).moments

    def higher(self, mean: Vector, covariance: Matrix, rows: Rows) -> DenseThirdOrder:
        return self._expected(mean, covariance, rows).higher

    def _expected(self, mean: Vector, covariance: Matrix, rows: Rows) -> Expected:
        loss = self._loss(mean[: rows.x.shape[1]], rows)
        rule = rule_of_scales(len(self.log_sds), self.rough)
        return averaged(loss, mean, covariance, rule, self.scales_target)

    def _loss(self, centre: Vector, rows: Rows) -> Callable[[Vector], tuple[Scalar, Matrix]]:
        """Gives the loss and its Hessian in b as a function of parameters near this b."""
        p, groups = len(centre), self.nesting(rows)

        def by_quadrature(point: Vector) -> tuple[Scalar, Matrix]:
            predictor = rows.x @ point[:p] + rows.offset
            integral = Integral(self.integrand(predictor, point[p:], rows, groups))
            return jnp.sign(groups.weights) @ integral.losses, integral.hessian(rows.x)

        return self._closed_form(centre, rows, groups) if self.scales_target else by_quadrature

    def _closed_form(
        self, centre: Vector, rows: Rows, groups: Nesting
    ) -> Callable[[Vector], tuple[Scalar, Matrix]]:
        """Gives a linear model's loss and its Hessian in b, as a function of the parameters.

        With r the residual at `centre`, C = [X, r] and a = (centre - b, 1), Woodbury's identity
        makes the loss

            a' (C'C / sigma^2 - B'B) a / 2 + log det R + n log(sigma sqrt(2 pi)),

        where [R, B] is what `Nesting.eliminated` gives. Only its sums read the rows.
        """
        columns = jnp.column_stack([rows.x, rows.y - rows.offset - rows.x @ centre])
        counts = self.known(rows).counts * jnp.sign(rows.weight)
        gram, eliminate = (
            columns.T @ (counts[:, None] * columns),
            self._elimination(rows, groups, columns),
        )
        signs, p, n_rows = list(map(groups.signs, groups.depths)), len(centre), counts.sum()

        def loss(point: Vector) -> tuple[Scalar, Matrix]:
            value, form = n_rows * (point[-1] + HALF_LOG_TWO_PI), gram * jnp.exp(-2 * point[-1])
            for line, sign in zip(eliminate(point[p:]), signs, strict=True):
                value += sign @ jnp.log(line[0])
                form -= (line[-p - 1 :] * sign) @ line[-p - 1 :].T
            away = jnp.append(centre - point[:p], 1.0)
            return value + away @ form @ away / 2, form[:p, :p]

        return loss

    def _elimination(
        self, rows: Rows, groups: Nesting, columns: Design
    ) -> Callable[[Vector], list[Array]]:
        """Sums each group's products once, and gives their elimination for any scales."""
        known = self.known(rows)
        z = jnp.hstack([known.z[i] for i in self.integrated])
        weighted = known.counts[:, None, None] * z[:, :, None]
        products = groups.summed(weighted * jnp.hstack([z, columns])[:, None]).transpose(1, 2, 0)

        def eliminate(scales: Vector) -> list[Array]:
            root, q = block_diag(*(self.root(scales, i) for i in self.integrated)), z.shape[1]
            left: Any = sum(root[i, :, None, None] * products[i] for i in range(q))
            square = sum(left[:, None, i] * root[i, :, None] for i in range(q))
            scaled = jnp.concatenate([square, left[:, q:]], 1)
            return groups.eliminated(scaled * jnp.exp(-2 * scales[-1]))

        return eliminate

    def quadrature_error(self, parameters: Vector, rows: Rows) -> Vector:
        """Gives the change in the loss's gradient that twice the nodes along each axis bring."""
        p, groups = rows.x.shape[1], self.nesting(rows)

        def change(point: Vector) -> Scalar:
            integrand = self.integrand(rows.x @ point[:p] + rows.offset, point[p:], rows, groups)
            gaps = Integral(integrand, finer=True).losses - Integral(integrand).losses
            return jnp.sign(groups.weights) @ gaps

        return jax.grad(change)(parameters)

    def sized_for(self, parts: Sequence[Rows]) -> "Mixed":
        """Gives the model with the least `n_groups` that suits all these parts of a table."""
        codes = (self.known(part).codes[:, self.integrated[0]] for part in parts)
        most = max(int(np.count_nonzero(np.diff(own))) for own in codes) + 2
        step = max(64, 1 << max(most.bit_length() - 4, 0))  # so that few sizes are compiled
        return replace(self, n_groups=-(-most // step) * step)
