"""From the estimates of deletions to a line for each fold."""

import numpy as np
import pandas as pd

from avu.crossval.deletions import Deletions
from avu.crossval.estimates import Estimate
from avu.crossval.estimator import estimate_all
from avu.crossval.folds import Folds
from avu.crossval.result import CrossValidation
from avu.crossval.weighing import Weigher
from avu.stored.state import State
from avu.stored.sums import canonical
from avu.unlearners.base import Unlearner
from avu.values.progress import progress_bar
from avu.values.rows import Rows

_NOTHING_DELETED = Estimate(0.0, 0.0, -1.0, np.inf, True, "importance")
_METHODS = ("importance", "unlearned", "refined", "refit")


def score_folds(
    state: State,
    raw: Rows,
    scheme: Folds,
    method: Unlearner,
    seed: int,
    refit: bool,
    progress: bool,
) -> CrossValidation:
    assert state.draws is not None
    deletions = Deletions.of(state.frame, raw, scheme.deletions)
    weigher = Weigher(state, deletions)
    with progress_bar("folds", total=len(deletions), disable=not progress) as bar:
        screenings, estimates = estimate_all(weigher, method, seed if refit else None, bar.update)
    before = [screening.plain.pareto_k for screening in screenings]
    if scheme.members is not scheme.deletions:
        scored = Deletions(
            deletions.terms, scheme.members, [np.zeros(0, int)] * len(scheme.members)
        )
        screenings = list(weigher.unmoved(scored))
    lines = []
    for fold, (outer, inner) in enumerate(zip(scheme.outer, scheme.inner, strict=True)):
        whole, part = estimates[outer], estimates[inner] if inner >= 0 else _NOTHING_DELETED
        elpd, size = whole.log_predictive - part.log_predictive, len(scheme.members[fold])
        lines.append(
            {
                # A standardised target's density goes back to the target's own units.
                "elpd": elpd - size * np.log(state.frame.scaling.scale[-1]),
                "mc_error": np.hypot(whole.error, part.error),
                "method": max(whole.method, part.method, key=_METHODS.index),
                "passed": whole.passed and part.passed,
                "pareto_k": np.max([whole.pareto_k, part.pareto_k])
                if inner >= 0
                else whole.pareto_k,
                "pareto_k_before": before[outer],
                "effective_draws": np.min([whole.effective_draws, part.effective_draws]),
                "n_rows": size,
                "influence": screenings[fold].mean_log_likelihood - elpd,
                "p": screenings[fold].log_mean_likelihood - elpd,
            }
        )
    return CrossValidation(
        scheme.kind,
        pd.DataFrame(lines, scheme.labels),
        state.draws[..., 0].size,
        sum(estimate.method == "refit" for estimate in estimates),
        scheme.fingerprint(canonical(raw.y)),
    )
