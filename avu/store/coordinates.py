"""The change of coordinates that follows a request.

A fit's scales, fill values and levels follow from its rows, so a request changes them. The update
runs in the old coordinates, under the prior that a refit would have. Its result is then mapped to
the new coordinates.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import numpy as np

from avu import functional as F
from avu.core.arrays import Array, Matrix, Positions, Vector, selected
from avu.core.gaussian import Gaussian
from avu.core.rows import Affine, Rows
from avu.models.expectations import DenseThirdOrder
from avu.statistics.sketch import Sketch
from avu.statistics.state import MAX_CUBIC_PARAMETERS, State, Statistic
from avu.store.preprocessor import NAMELESS, Mask, Preprocessor


@dataclass(frozen=True)
class CoordinateChange:
    """The change of coordinates from before a request to after it.

    Attributes:
        old: The preprocessor before the request.
        new: The preprocessor after it, which still has the same columns.
        state: The state before the request. If it is given, the parameters on which no row will
            depend any more are frozen. They keep their distribution given the others during the
            update, and get their prior only afterwards. That is exact, since they affect no other
            parameter. Otherwise they would lose nearly all their precision in the update, which
            would magnify every earlier error.
    """

    old: Preprocessor
    new: Preprocessor
    state: State | None = None

    @functools.cached_property
    def end(self) -> Preprocessor:
        """`new`, recoded if a level that joins becomes a formula's reference level."""
        return self.new.reordered()

    @functools.cached_property
    def frozen(self) -> Mask:
        """Which parameters keep their conditional distribution during the update."""
        if self.state is None:
            return np.zeros(self.old.n_parameters, bool)
        columns = self.new.unread & ~self.old.unread
        columns[list(self._new_references)] = True
        return parameters_of(self.new, columns)

    @functools.cached_property
    def _new_references(self) -> dict[int, Vector]:
        """The columns of levels that become a formula's reference, as sums of those that stay."""
        prep = self.new
        if prep.schema.formula is None or not prep.empty_levels:
            return {}
        schema = _with_rows_only(prep).schema
        sums, kept = prep.schema.in_terms_of(schema), prep.columns_for(schema)
        centre, scale = (part[:-1] for part in prep.scaling)
        scaled = np.zeros((prep.n_columns,) * 2)
        scaled[:, kept] = sums * scale[kept]
        scaled[:, 0] += sums @ centre[kept] - centre
        gone = np.setdiff1d(np.flatnonzero(sums.any(1)), kept)
        return {column: scaled[column] / scale[column] for column in gone}

    @property
    def moves(self) -> bool:
        """Whether the map between the two coordinates may differ from the identity."""
        recoded = self.end is not self.new or bool(self.frozen.any())
        return self.old.settings.standardize or bool(self.old.fills) or recoded

    @functools.cached_property
    def maps(self) -> tuple[Affine, Affine]:
        """The affine map from the old parameters to the new ones, and its inverse.

        It first accounts for new scales and fill values. Then a new reference level hands its
        effect to the other levels. Last, each frozen parameter f is replaced by its residual given
        the others, w_f + P_ff^-1 P_fo w_o, where P is the posterior precision. That makes it
        independent of them.
        """
        maps, frozen, width = self._rescaling(), self.frozen, self.new.n_columns
        if self.end is not self.new:
            ahead, back = _recoding(self.new, self.end), _recoding(self.end, self.new)
            maps = _followed(maps[0], ahead), _followed(back, maps[1])
        if not (self.state and frozen.any()):
            return maps
        handed, slopes = np.zeros((2, len(frozen), len(frozen)))
        for start in self.new.starts:
            for column, shares in self._new_references.items():
                handed[start : start + width, start + column] = shares
        maps = _sheared(*maps, handed * ~frozen[:, None])
        coupling = maps[1].pull_back_derivative(self.state.precision)[frozen]
        slopes[frozen] = np.linalg.solve(coupling[:, frozen], coupling) * ~frozen
        return _sheared(*maps, slopes)

    def _rescaling(self) -> tuple[Affine, Affine]:
        """Gives the maps, forward and back, for the new scales and fill values alone."""
        old, new = self.old, self.new
        scaling = new.scaling.relative_to(old.scaling)
        # A column that turns constant no longer meets the data, so its scale is free. Keeping the
        # old one makes the change of prior small. Its coefficient is then reset to the prior.
        scaling.scale[:-1][new.flat] = 1.0
        forward, back = map(old.model.reparametrisation, (scaling, scaling.inverse()))
        if old.fills:
            forward = forward._replace(matrix=forward.matrix @ self._refilling(1))
            back = back._replace(matrix=self._refilling(-1) @ back.matrix)
        return forward, back

    def _refilling(self, sign: int) -> Matrix:
        """Gives the matrix by which missing-value indicators make up for new fill values."""
        old, matrix = self.old, np.eye(self.old.n_parameters)
        moves = {name: sign * float(old.fills[name] - self.new.fills[name]) for name in old.fills}
        starts = old.starts
        for source, column, factor in old.schema.filling(moves):
            matrix[starts + source, starts + column] = factor
        return old.model.reparametrisation(old.scaling).matrix @ matrix @ old.unscaling.matrix

    @functools.cached_property
    def refit_prior(self) -> Gaussian:
        """The prior of a refit in the old coordinates, with frozen parameters as they are."""
        prior, frozen = self.end.prior, self.frozen
        if self.state and frozen.any():
            q = self.maps[1].pull_back(self.state.posterior)
            precision = np.where(np.outer(frozen, frozen), q.precision, prior.precision)
            prior = Gaussian(np.where(frozen, q.mean, prior.mean), precision)
        return self.maps[0].pull_back(prior) if self.moves else prior

    def terms(self, raw: Rows) -> Rows:
        """Scales the encoded rows that leave or join into the old coordinates."""
        return self.old.scaled(raw, self.old.flat & self.new.flat)

    def warm_start(self, state: State, added: Rows) -> State:
        """Moves the parameters that only the added rows depend on close to their result.

        A new category's coefficient starts at its prior, too far from its posterior for a Taylor
        series to reach. So its prior is swapped for its conditional distribution in a fit to the
        added rows. No other row depends on it, so the stored statistic stays exact, and the request
        swaps the prior back.

        Args:
            state: The state before the request.
            added: The rows that join, in the old coordinates and with positive weights.

        Returns:
            The state from which the update starts.
        """
        own = parameters_of(self.old, self.old.unread & ~self.new.unread)
        if not own.any():
            return state
        model, prior, plain = self.old.model, state.prior, Statistic("gaussian")
        start = _swapped(state.posterior, prior, self.refit_prior)
        fit, _ = jax.device_get(F.learn(model, added.padded(), prior=start, statistic=plain))
        coupling = fit.precision[own]
        conditional = coupling.T @ np.linalg.solve(coupling[:, own], coupling)
        factors = Gaussian(prior.mean, prior.precision * own), Gaussian(fit.mean, conditional)
        q = _swapped(state.posterior, *factors)
        higher = state.higher and state.higher.opened(state.precision, prior).settled(q)
        return jax.device_get(state.at(q, higher=higher, prior=_swapped(prior, *factors)))

    def carry(self, state: State) -> tuple[Preprocessor, State]:
        """Maps the result of the update from the old coordinates to the new ones.

        Returns:
            The preprocessor that a fresh fit would have, without any level that lost its last row,
            and the state in its coordinates.
        """
        end = self.end
        if self.moves:
            (matrix, shift), back = self.maps
            draws = None if state.draws is None else state.draws @ matrix.T + shift
            mean = matrix @ state.mean + shift
            state = _mapped(replace(state, draws=draws), mean, back.pull_back_derivative)
            if end.flat.any() or self.frozen.any():
                state = _reset(state, self.frozen | parameters_of(end, end.flat), end.prior)
        state = replace(state, prior=end.prior, n_rows=np.array(end.total_weight))
        final = _with_rows_only(end)
        return _renamed(final), reindex(state, end, final)


def _recoding(source: Preprocessor, target: Preprocessor) -> Affine:
    """Gives the map between two preprocessors' parameters, for other reference levels."""
    matrix, width = np.eye(source.n_parameters), source.n_columns
    shares = source.schema.in_terms_of(target.schema).T
    for start in source.starts:
        matrix[start : start + width, start : start + width] = shares
    raw = _followed(source.unscaling, Affine(matrix, np.zeros(len(matrix))))
    return _followed(raw, target.model.reparametrisation(target.scaling))


def _followed(first: Affine, second: Affine) -> Affine:
    return Affine(second.matrix @ first.matrix, second.matrix @ first.shift + second.shift)


def _sheared(forward: Affine, back: Affine, by: Matrix) -> tuple[Affine, Affine]:
    """Follows a map by w -> w + B w. Since B B = 0, the inverse of that is w -> w - B w."""
    ahead = Affine(*(part + by @ part for part in forward))
    return ahead, back._replace(matrix=back.matrix - back.matrix @ by)


def _swapped(q: Gaussian, old: Gaussian, new: Gaussian) -> Gaussian:
    """Gives the Gaussian proportional to q * new / old. The two factors may be improper."""
    precision = q.precision - old.precision + new.precision
    pull = new.precision @ (new.mean - q.mean) - old.precision @ (old.mean - q.mean)
    return Gaussian(q.mean + np.linalg.solve(precision, pull), precision)


def _mapped(state: State, mean: Vector, transform: Callable[[Array], Array]) -> State:
    """Gives the state at a new mean, with each derivative passed through `transform`."""
    higher = state.higher and state.higher.transformed(transform)
    return state.at(Gaussian(mean, transform(state.precision)), higher=higher)


def _reset(state: State, idle: Mask, prior: Gaussian) -> State:
    """Gives the `idle` parameters their zero-mean prior, independent of the others."""

    def cleared(derivative: Array) -> Array:
        result, block = np.zeros_like(derivative), np.ix_(*[~idle] * derivative.ndim)
        result[block] = derivative[block]
        return result

    state = _mapped(state, cleared(state.mean), cleared)
    return state.at(Gaussian(state.mean, state.precision + prior.precision * idle))


def without_empty_levels(prep: Preprocessor) -> Preprocessor:
    """Gives a preprocessor the levels, reference levels and names of a fresh fit to its rows."""
    return _renamed(_with_rows_only(prep.reordered()))


def _renamed(prep: Preprocessor) -> Preprocessor:
    schema = prep.schema.without_lost_references()
    return prep if schema is prep.schema else replace(prep, schema=schema)


def _with_rows_only(prep: Preprocessor) -> Preprocessor:
    """Drops levels with no rows. A NumPyro model keeps their places, and drops their names."""
    if not (gone := prep.empty_levels):
        return prep
    schema = prep.schema
    if not prep.program:
        left = schema.levels
        for name, level in gone:
            left[name] -= {level}
        return prep.reindex(replace(schema.with_levels(left), due={}))
    features = dict(schema.features)
    for name, level in gone:
        levels = enumerate(features[name] or [])
        features[name] = [f"{NAMELESS}{i}" if each == level else each for i, each in levels]
    return replace(prep, schema=replace(schema, features=features))


def reindex(state: State, old: Preprocessor, prep: Preprocessor) -> State:
    """Rewrites a state for a design matrix with other columns.

    A new parameter gets its prior. The parameters that go are conditioned on being zero. Usually no
    row depends on them, so that changes nothing else. The exception is a formula's new reference
    level in a model that holds draws, where it could not be frozen.

    Args:
        state: The state, in the columns of `old`.
        old, prep: The preprocessors before and after.

    Returns:
        The state in the columns of `prep`. It loses its third derivatives if the model has become
        too wide for them, or if they are a sketch and rows depend on a parameter that goes.
    """
    if prep.n_columns == old.n_columns:
        return state
    sources = parameters_for(old, prep)
    gone = np.isin(np.arange(old.n_parameters), sources, invert=True)
    precision = selected(state.precision, sources) + prep.prior.precision * (sources < 0)
    slopes = np.linalg.solve(precision, selected(state.precision[gone], sources, 1).T)

    def moved(points: Array) -> np.ndarray:
        return selected(points, sources, 1) + points[..., gone] @ slopes.T

    higher = state.higher
    too_wide = isinstance(higher, DenseThirdOrder) and len(sources) > MAX_CUBIC_PARAMETERS
    was_read = isinstance(higher, Sketch) and (gone & ~parameters_of(old, old.unread)).any()
    higher = higher.select(sources) if higher and not (too_wide or was_read) else None
    q = Gaussian(moved(state.mean), precision)
    draws = None if state.draws is None else moved(state.draws)
    return state.at(q, higher=higher, prior=prep.prior, draws=draws)


def parameters_for(old: Preprocessor, new: Preprocessor) -> Positions:
    """Gives the position of each new parameter among the old ones, or -1 if it has none."""
    columns, n_coefficients = old.columns_for(new.schema), old.model.n_outputs * old.n_columns
    blocks = [np.where(columns < 0, -1, start + columns) for start in old.starts]
    return np.concatenate([*blocks, np.arange(n_coefficients, old.n_parameters)])


def parameters_of(prep: Preprocessor, columns: Mask) -> Mask:
    """Marks the parameters that multiply the given columns of the design matrix."""
    mask = np.zeros(prep.n_parameters, bool)
    mask[: prep.model.n_outputs * len(columns)] = np.tile(columns, prep.model.n_outputs)
    return mask
