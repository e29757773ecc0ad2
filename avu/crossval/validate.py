"""`cross_validate`, which fits a model once and then estimates every fold's predictive density."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from avu.core.compilation import double_precision
from avu.core.errors import InputError, warn
from avu.core.progress import progress_bar
from avu.core.rows import Rows
from avu.crossval.folds import Deletions, Folds, at_random, by_group, into_the_future, one_row_each
from avu.crossval.mixed import GroupDeletions, for_sampling
from avu.crossval.result import TARGET, CrossValidation, Scored
from avu.crossval.weighing import METHODS, Estimate, FoldEstimator
from avu.models.autoregressive import Autoregressive
from avu.store.draws import Sampling
from avu.store.fitting import ModelLike, Prepared, name_of, prepare, resolved_model, target_of
from avu.store.gaussian import GaussianSnapshot
from avu.store.gaussian_fit import fit_state
from avu.store.grouping import MixedPreprocessor
from avu.store.model import PathLike, TableLike
from avu.store.preprocessor import Preprocessor, built_in
from avu.store.settings import Settings
from avu.store.snapshot import Snapshot
from avu.store.sums import canonical
from avu.tables.inference import Roles
from avu.tables.reading import read_table
from avu.unlearners.policy import Policy
from avu.unlearners.unlearner import Unlearner


@double_precision()
def cross_validate(
    table: TableLike,
    target: str | None = None,
    id: str | None = None,
    model: ModelLike = "logistic",
    prior_scale: float = 1.0,
    standardize: bool = True,
    *,
    group: str | None = None,
    folds: int | str | None = None,
    time: str | None = None,
    min_train: int = 20,
    horizon: int = 1,
    refit: bool = True,
    progress: bool = True,
    features: Sequence[str] | None = None,
    offset: str | None = None,
    categorical: Sequence[str] = (),
    missing: str = "refuse",
    statistic: str = "auto",
    unlearner: PathLike | None = None,
    learner: str = "nuts",
    draws: Any = None,
    seed: int = 0,
    trials: str | None = None,
    formula: str | None = None,
    intercept_scale: float | None = None,
) -> CrossValidation:
    """Estimates a model's expected log predictive density (elpd) by cross-validation.

    The exact posterior is sampled once. Each fold is then scored by importance sampling, after
    unlearning has moved the draws if that is needed, and by a refit only if those fail. By default
    each row is left out in turn. `group`, `folds` and `time` choose other schemes.

    Args:
        table, target, id, model, prior_scale, standardize: As for `fit`. The prior, and so any
            standardising, stays as it is on the whole table.
        group: A column. Each of its groups is left out in turn.
        folds: A number of random folds, which keep any groups whole, or a column that names them.
        time: A column of numbers or ISO dates, to predict later rows from earlier ones. Rows with
            equal times form one step.
        min_train: With `time`, the number of steps before the first fold.
        horizon: With `time`, the number of steps that each fold predicts from all earlier ones.
        refit: Whether to sample afresh for a fold that fails its diagnostics, or only to flag it.
        progress: Whether to show a progress bar.
        features, offset, trials, categorical, missing, formula: As for `fit`.
        intercept_scale, statistic, unlearner, draws, seed: As for `fit`.
        learner: It must be "nuts", since the figures are for the exact posterior.

    Returns:
        The total and a line for each fold. Folds that fail stay in the total, with an `AvuWarning`.
        A fold's label is its ID, index, position, group or first time. A category that occurs in
        one fold only is predicted from its prior.

    Raises:
        InputError: If the table or a setting cannot be used, or the options for the scheme
            conflict.
        ConvergenceError: If the fit to the whole table fails.
    """
    if learner in ("variational", "mode"):
        raise InputError("cross-validation is of the exact posterior; leave learner as 'nuts'")
    if (time is not None and (group, folds) != (None, None)) or (group and isinstance(folds, str)):
        raise InputError(
            "choose one of group, folds and time; only a number of folds goes with group"
        )
    resolved, sampling = resolved_model(model), Sampling.of(learner, draws, seed)
    reserved = [name for name in (group, time, folds) if isinstance(name, str)]
    columns = id, offset, features, categorical, missing, reserved, trials
    roles = Roles(target_of(target, resolved, formula), *columns, formula=formula)
    if id is None and isinstance(resolved, str) and isinstance(built_in(resolved), Autoregressive):
        roles = replace(roles, id=time)
    policy = Policy(weights=GaussianSnapshot.network(unlearner))
    prior = prior_scale, intercept_scale, standardize
    settings = Settings.of_new_fit(name_of(resolved), *prior, statistic)
    prepared = prepare([read_table(table)], roles, resolved, settings)
    prep, (cells,), (raw,) = prepared
    prep = for_sampling(prep) if isinstance(prep, MixedPreprocessor) else prep

    if time is not None:
        scheme = into_the_future(cells, time, min_train, horizon)
    elif isinstance(folds, str):
        scheme = by_group(cells, folds)._replace(kind="K-fold")
    elif folds is not None:
        groups = None if group is None else by_group(cells, group)
        scheme = at_random(folds, len(cells), groups, seed)
    elif group is not None:
        scheme = by_group(cells, group)
    else:
        scheme = one_row_each(_row_labels(table, prepared))

    snapshot = GaussianSnapshot(prep, fit_state(prep, [raw], sampling, as_guide=True))
    policy.check_weights(prep.model, snapshot.state)
    method = policy.proposing(snapshot.state)
    result = _scored(snapshot, raw, scheme, method, seed if refit else None, progress)
    if result.n_failed:
        first, reason = next(result.folds["reason"][~result.folds["passed"]].items())
        warn(
            f"{result.n_failed} folds, the first of them {first!r}, fail their diagnostics, so "
            f"elpd is unreliable. There {reason}; see the result's folds, and take more draws"
        )
    return result


def _row_labels(source: TableLike, prepared: Prepared) -> Any:
    """Returns each row's ID, or else its index in a pandas frame, or else its position from 0."""
    prep, (cells,), _ = prepared
    if prep.schema.id is not None:
        prep.schema.ids(cells)
        return cells.column(prep.schema.id)
    if isinstance(source, pd.DataFrame):
        return source.index[cells.positions]
    return cells.positions


def _scored(
    snapshot: Snapshot,
    raw: Rows,
    scheme: Folds,
    method: Unlearner,
    seed: int | None,
    progress: bool,
) -> CrossValidation:
    prep = snapshot.preprocessor
    deletions = (GroupDeletions if prep.schema.groups else Deletions).of(
        prep, raw, scheme.deletions
    )
    weigher = FoldEstimator(snapshot, deletions, seed)
    with progress_bar("folds", total=len(deletions), disable=not progress) as bar:
        screenings, estimates = weigher.estimate_all(method, bar.update)
    before = [screening.plain.pareto_k for screening in screenings]
    if scheme.members is not scheme.deletions:
        alone = Deletions.plain(deletions.terms, scheme.members)
        alone = GroupDeletions.of(prep, raw, scheme.members) if prep.schema.groups else alone
        screenings = list(weigher.unmoved(alone))
    # For the inner index -1, which deletes nothing.
    estimates.append(Estimate(0.0, 0.0, -np.inf, np.inf, True, "importance"))
    lines, scored = [], Scored(TARGET, np.zeros(len(raw.y)))
    if prep.program:
        from avu.crossval.quantities import scored_by  # NumPyro is slow to import

        scored = scored_by(prep.program, raw, snapshot.state.mean)
    # The density of a standardised or a transformed target goes back to the target's own units.
    units = scored.log_jacobians - np.log(prep.scaling.scale[-1])
    for fold, (outer, inner) in enumerate(zip(scheme.outer, scheme.inner, strict=True)):
        whole, part = estimates[outer], estimates[inner]
        elpd, members = whole.log_predictive - part.log_predictive, scheme.members[fold]
        line = {
            "elpd": elpd + units[members].sum(),
            "mc_error": np.hypot(whole.error, part.error),
            "method": max(whole.method, part.method, key=METHODS.index),
            "passed": whole.passed and part.passed,
            "pareto_k": np.maximum(whole.pareto_k, part.pareto_k),
            "pareto_k_before": before[outer],
            "effective_draws": np.minimum(whole.effective_draws, part.effective_draws),
            "n_rows": len(members),
            "influence": screenings[fold].mean_log_likelihood - elpd,
            "p": screenings[fold].log_mean_likelihood - elpd,
            "reason": whole.reason or part.reason,
        }
        lines.append(line)
    folds, n_draws = pd.DataFrame(lines, scheme.labels), len(weigher.draws)
    n_refits = sum(estimate.method == "refit" for estimate in estimates)
    fingerprint, likelihood = scheme.fingerprint(canonical(raw.y)), _kind_of_likelihood(prep)
    return CrossValidation(
        scheme.kind, folds, n_draws, n_refits, fingerprint, likelihood, scored.quantity
    )


def _kind_of_likelihood(prep: Preprocessor) -> str | None:
    continuous = prep.model.target in ("real", "positive")
    sites = prep.program.discrete_sites() if prep.program else [not continuous]
    return " and ".join(sorted({"discrete" if site else "continuous" for site in sites})) or None
