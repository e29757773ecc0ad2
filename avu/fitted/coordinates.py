"""The change of coordinates that follows a request.

A fit's scales and levels follow from its rows, so erasing rows changes them. The update runs in
the old coordinates, under the prior that a refit would have. Its result is then carried over.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from avu.core.arrays import Array, Vector
from avu.core.gaussian import Gaussian
from avu.core.rows import Affine, Scaling
from avu.fitted.frame import Frame, Mask, Snapshot
from avu.unlearners.state import State


class Change(NamedTuple):
    """From the coordinates of `old` to those of `new`: `scaling` for rows, `forward` for W."""

    old: Frame
    new: Frame
    scaling: Scaling
    forward: Affine

    @classmethod
    def between(cls, old: Frame, new: Frame) -> "Change":
        scaling = new.scaling.relative_to(old.scaling)
        # A column that turns constant no longer meets the data, so its scale is free. Keeping the
        # old one makes the change of prior small. Its coefficient is then reset to the prior.
        scaling.scale[:-1][new.flat] = 1.0
        return cls(old, new, scaling, old.model.reparametrisation(scaling))

    @property
    def refit_prior(self) -> Gaussian:
        """In the old coordinates."""
        prior = self.old.prior
        return self.forward.pull_back(prior) if self.old.settings.standardize else prior

    def carry(self, state: Snapshot) -> Snapshot:
        """From the old coordinates to the new."""
        statistic, draws = state.statistic, state.draws
        if self.old.settings.standardize:
            matrix, shift = self.forward
            backward = self.old.model.reparametrisation(self.scaling.inverse())
            mean = matrix @ statistic.mean + shift
            statistic = _reset(_mapped(statistic, mean, backward.pull_back_derivative), self.new)
            draws = None if draws is None else draws @ matrix.T + shift
        frame, kept = without_empty_levels(self.new)
        if kept is not None:
            statistic = replace(
                statistic,
                mean=statistic.mean[kept],
                precision=statistic.precision[np.ix_(kept, kept)],
                higher=statistic.higher and statistic.higher.select(kept),
            )
            draws = None if draws is None else draws[..., kept]
        return Snapshot(frame, replace(statistic, prior=frame.prior), draws)


def _mapped(statistic: State, mean: Vector, transform: Callable[[Array], Array]) -> State:
    """At a new mean, with each derivative passed through `transform`."""
    higher = statistic.higher and statistic.higher.transformed(transform)
    return replace(statistic, mean=mean, precision=transform(statistic.precision), higher=higher)


def _reset(statistic: State, frame: Frame) -> State:
    """Give the parameters of constant columns their prior, independent of the others."""
    if not frame.flat.any():
        return statistic
    idle = _parameters_of(frame, frame.flat)

    def cleared(derivative: Array) -> Array:
        result, block = np.zeros_like(derivative), np.ix_(*[~idle] * derivative.ndim)
        result[block] = derivative[block]
        return result

    statistic = _mapped(statistic, cleared(statistic.mean), cleared)
    return replace(statistic, precision=statistic.precision + frame.prior.precision * idle)


def without_empty_levels(frame: Frame) -> tuple[Frame, Mask | None]:
    """The frame, and the parameters that it keeps if any go.

    A NumPyro model's parameters are fixed, so there an empty level loses only its name.
    """
    terms, totals = frame.schema.terms, frame.sums.first[1:-1]
    gone = {term for term, n in zip(terms, totals, strict=True) if not n and term[1] is not None}
    for name in frame.schema.coded:
        counts = frame.tallies.get(str(frame.schema.spans[name][0]), ())
        levels = zip(frame.schema.features[name] or [], counts, strict=False)
        gone |= {(name, level) for level, n in levels if not n}
    if not gone:
        return frame, None
    features = dict(frame.schema.features)
    for name in {name for name, _ in gone}:
        features[name] = [
            f" erased {code}" if (name, level) in gone else level  # no cell starts with a space
            for code, level in enumerate(features[name] or [])
            if frame.program or (name, level) not in gone
        ]
    schema = replace(frame.schema, features=features)
    if frame.program:
        return replace(frame, schema=schema), None
    empty = np.array([False, *(term in gone for term in terms)])
    narrower = replace(frame, schema=schema, sums=frame.sums.select(~empty))
    return narrower, ~_parameters_of(frame, empty)


def _parameters_of(frame: Frame, columns: Mask) -> Mask:
    """The parameters that multiply these columns of x."""
    mask = np.zeros(frame.n_parameters, bool)
    mask[: frame.model.n_outputs * len(columns)] = np.tile(columns, frame.model.n_outputs)
    return mask
