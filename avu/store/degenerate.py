"""Why a regression has no usable fit, where the table itself is the cause."""

from collections.abc import Iterable

import numpy as np

from avu.core.compilation import compiled
from avu.core.errors import ConvergenceError
from avu.core.rows import Rows
from avu.models.mixed.model import Mixed
from avu.statistics.state import State
from avu.store.grouping import MixedPreprocessor
from avu.store.preprocessor import Preprocessor
from avu.tables.table import whole

# The share of a standardised column, or of the target, that the other columns may leave before a
# fit loses half or more of its digits. They and the number of cells to look at are chosen by hand.
_EXACT, _COLLINEAR, _CELLS = 1e-6, 1e-5, 2**23
# The log of a scale over its prior's median, below which the quadrature is not worth checking.
_LARGE_EFFECTS = 1.2


def refuse_degenerate(prep: Preprocessor, raw: Iterable[Rows]) -> None:
    """Explains a failed fit, if the target is fitted exactly or columns are nearly collinear.

    Args:
        prep: The preprocessor of a model with a design matrix.
        raw: Its encoded rows. Only a sample of the first part is read.

    Raises:
        ConvergenceError: If either cause is found. Otherwise the function returns.
    """
    if isinstance(prep, MixedPreprocessor):
        _refuse_constant_groups(prep, whole(raw))
    part = next(own for own in raw if len(own.y))
    rows = prep.design(part.take(slice(None, None, 1 + len(part.y) * prep.n_columns // _CELLS)))
    if prep.series or len(rows.y) <= prep.n_columns:
        return
    x, y = _standardised(np.asarray(rows.x)), _standardised(np.asarray(rows.y - rows.offset))
    if prep.model.scales_target and np.linalg.norm(y - x @ np.linalg.lstsq(x, y)[0]) < _EXACT:
        raise ConvergenceError(
            f"the columns give the target {prep.schema.target!r} exactly, so its noise cannot be "
            "fitted; leave out any column that it was computed from, or that was computed from it"
        )
    # A category's indicators always add up to one, and the prior is meant to settle that.
    numbers = np.flatnonzero(((x != x.min(0)) & (x != x.max(0))).any(0))
    _, sizes, directions = np.linalg.svd(x[:, numbers], full_matrices=False)
    if len(numbers) > 1 and sizes[-1] < _COLLINEAR:
        shares, names = np.abs(directions[-1]), list(prep.schema.products.values())
        involved = [repr(names[i]) for i in numbers[shares > 0.1 * shares.max()]]
        raise ConvergenceError(
            f"the columns {', '.join(involved[:8])} are nearly collinear, so the fit cannot tell "
            "their effects apart; drop some, centre a number before taking its powers, or use a "
            "smaller prior scale"
        )


def _refuse_constant_groups(prep: MixedPreprocessor, raw: Rows) -> None:
    y = raw.y - raw.offset
    for factor, codes in zip(prep.model.factors, prep.codes(raw).T, strict=True):
        _, first, places = np.unique(codes, True, True)
        if prep.model.scales_target and np.std(y - y[first][places]) < 10 * _EXACT * y.std():
            raise ConvergenceError(
                f"the target {prep.schema.target!r} hardly varies within the groups of "
                f"{factor.label!r}, so its noise cannot be fitted; look for a group with an "
                "extreme value, or fit one row for each group without that term"
            )


def require_accurate_quadrature(prep: MixedPreprocessor, raw: Iterable[Rows], state: State) -> None:
    """Refuses a mixed model's fit if finer nodes would move it by half a standard deviation.

    Raises:
        ConvergenceError: In that case, which needs large effects and few rows in each group.
    """
    model, scales = prep.model, np.asarray(state.mean[prep.n_columns :])
    if model.scales_target or (scales - prep.prior.mean[prep.n_columns :]).max() < _LARGE_EFFECTS:
        return
    model, blocks = prep.in_blocks(raw)
    change = np.asarray(blocks.total(_quadrature_error, model, state.mean))
    if not change @ np.linalg.solve(state.precision, change) < 0.5**2:
        raise ConvergenceError(
            "the groups' effects are so large, for so few rows each, that they cannot be "
            "integrated out accurately; leave out a group term or a slope, or use NumPyro"
        )


_quadrature_error = compiled(0)(Mixed.quadrature_error)


def _standardised(values: np.ndarray) -> np.ndarray:
    """Centres each column and scales it to length one. A constant column becomes zero."""
    centred = (values - values.mean(0)) * (np.ptp(values, axis=0) > 0)
    lengths = np.linalg.norm(centred, axis=0)
    return centred / np.where(lengths > 0, lengths, 1.0)
