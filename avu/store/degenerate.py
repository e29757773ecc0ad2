"""Why a regression has no usable fit, where the table itself is the cause."""

from collections.abc import Iterable

import numpy as np

from avu.core.errors import ConvergenceError
from avu.core.rows import Rows
from avu.store.preprocessor import Preprocessor

# The share of a standardised column, or of the target, that the other columns may leave before a
# fit loses half or more of its digits. They and the number of cells to look at are chosen by hand.
_EXACT, _COLLINEAR, _CELLS = 1e-6, 1e-5, 2**23


def refuse_degenerate(prep: Preprocessor, raw: Iterable[Rows]) -> None:
    """Explains a failed fit, if the target is fitted exactly or columns are nearly collinear.

    Args:
        prep: The preprocessor of a model with a design matrix.
        raw: Its encoded rows. Only a sample of the first part is read.

    Raises:
        ConvergenceError: If either cause is found. Otherwise the function returns.
    """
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


def _standardised(values: np.ndarray) -> np.ndarray:
    """Centres each column and scales it to length one. A constant column becomes zero."""
    centred = (values - values.mean(0)) * (np.ptp(values, axis=0) > 0)
    lengths = np.linalg.norm(centred, axis=0)
    return centred / np.where(lengths > 0, lengths, 1.0)
