"""Importance weights for deletions from a hierarchical model, with group effects moved by draw.

A deletion changes the conditional posteriors of only the groups that it touches. So all the
deletions that touch different groups share one pass over the rows, and leaving out every group
takes just one.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from avu.core.arrays import Array, Matrix, PerDraw, Positions, Vector, Vectors
from avu.core.averages import smooth
from avu.core.rows import Rows
from avu.crossval.folds import Deletions
from avu.models.conditionals import Effects
from avu.models.numpyro_program import Program
from avu.models.numpyro_structure import hierarchy_of

# Chosen by hand: the draws on which a map of the shared parameters is found, the most attempts at
# it, and the effective draws for each parameter that its covariance needs.
_TRIAL, _ATTEMPTS, _PER_PARAMETER = 1000, 5, 20


class GroupWeights:
    """Computes log weights after moving each group's effects to their new conditional posterior.

    A weight is w = p(f(W), D_r) det f'(W) / p(W, D), where f is the move and D_r the retained rows.

    Args:
        model: A NumPyro program with groups.
        deletions: The rows that each deletion takes out.
        draws: Draws W of the posterior of all the rows D.
    """

    def __init__(self, model: Program, deletions: Deletions, draws: Vectors):
        self.deletions, terms = deletions, deletions.terms
        self.effects = Effects(model, hierarchy_of(model, terms), draws)
        self.shared = np.asarray(draws[:, self.effects.hierarchy.groups.shared])
        self.noise, self.before = self.effects.whitened(terms)

    def in_place(self, chosen: Positions) -> Iterator[tuple[int, PerDraw]]:
        """Weighs the draws for some deletions, with the shared parameters left where they are.

        Yields:
            The index of each `chosen` deletion, and its log weights. The order may differ.
        """
        terms, removed = self.deletions.terms, self.deletions.removed
        of_rows, rounds = self.effects.hierarchy.of_rows, list[dict[int, Any]]()
        busy = np.zeros(self.noise.shape[1], int)
        for i in chosen.tolist():
            touched = np.unique(of_rows[removed[i]])
            turn = busy[touched].max()
            rounds += [{}] * int(turn == len(rounds))
            rounds[turn][i], busy[touched] = touched, turn + 1
        for together in rounds:
            gone = np.concatenate([removed[i] for i in together])
            _, after = self.effects.unwhitened(terms.without(gone), self.shared, self.noise)
            for i, touched in together.items():
                yield i, (self.before[:, touched] - after[:, touched]).sum(1)

    def moved(self, i: int, log_weights: PerDraw, first: tuple[Matrix, Vector] | None) -> PerDraw:
        """Weighs the draws for one deletion, after also moving the shared parameters.

        Their map is affine. It is improved a few times on a subset of the draws, by matching the
        moments of the weighted draws.

        Args:
            i: The index of the deletion.
            log_weights: Its log weights from `in_place`.
            first: A matrix and a shift to try first, or None.

        Returns:
            The log weights of all the draws, under the map that gave the most effective draws.

        References:
            Paananen, Piironen, Buerkner and Vehtari (2021), Implicitly adaptive importance
            sampling.
        """
        retained, count = self.deletions.retained(i), len(self.shared)
        some, size = np.arange(0, count, -(-count // _TRIAL)), self.shared.shape[1]
        best: tuple[Array, Array] = np.eye(size), np.zeros(size)
        draws, most = self.shared, smooth(log_weights).effective_size / count
        for attempt in range(_ATTEMPTS):
            if first and not attempt:
                trial = first
            else:
                matrix, shift = _matching(draws, log_weights)
                trial = best[0] @ matrix, best[1] @ matrix + shift
            found = self._log_weights(retained, some, *trial)
            share = smooth(found).effective_size / len(some)
            gained = share > 1.1 * most
            if share > most or np.isnan(most):
                best, most, log_weights = trial, share, found
                draws = self.shared[some] @ best[0] + best[1]
            if most > 0.7 or attempt and not gained:
                break
        return self._log_weights(retained, np.arange(count), *best)

    def _log_weights(self, rows: Rows, some: Positions, matrix: Matrix, shift: Vector) -> PerDraw:
        moved = self.shared[some] @ matrix + shift
        _, after = self.effects.unwhitened(rows, moved, self.noise[some])
        return self.before[some].sum(1) - after.sum(1) + np.linalg.slogdet(matrix)[1]


def _matching(draws: Vectors, log_weights: PerDraw) -> tuple[Matrix, Vector]:
    """Returns the map W -> W matrix + shift that gives the draws their weighted moments.

    If too few draws are effective to estimate a covariance, it matches only the mean.
    """
    weights, matrix = smooth(log_weights), np.eye(draws.shape[1])
    ratios = np.nan_to_num(weights.ratios, nan=1.0)
    if weights.effective_size > _PER_PARAMETER * len(matrix):
        old, new = (np.atleast_2d(np.cov(draws.T, aweights=w)) for w in (None, ratios))
        matrix = np.linalg.solve(np.linalg.cholesky(old).T, np.linalg.cholesky(new).T)
    return matrix, ratios @ draws / len(draws) - draws.mean(0) @ matrix
