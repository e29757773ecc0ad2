"""What a stored model hands back: its posterior, draws, predictions and previews."""

import functools
import hmac
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Float
from numpy.typing import NDArray

from avu import functional as F
from avu.certificates.certificate import ONE_RELEASE, Certificate
from avu.core.arrays import Array, Matrices, Matrix, PerRow, Scalar, Vector, Vectors
from avu.core.compilation import compiled
from avu.core.devices import one_blas_thread, side_by_side
from avu.core.errors import AvuWarning, InputError
from avu.core.gaussian import Gaussian, inverse_factor
from avu.core.noise import Secret, gaussian_mechanism, without_last_bits
from avu.core.progress import progress_bar
from avu.core.rows import Affine, Rows, request_size
from avu.learners.nuts import CHAINS
from avu.learners.variational import FIT_ERROR
from avu.mode import point
from avu.models.expectations import DenseThirdOrder
from avu.models.families import Dispersed
from avu.models.family import Family
from avu.models.prediction import Prediction, outcome_interval, predict
from avu.reports.glossary import title
from avu.reports.report import Report
from avu.statistics.sketch import Sketch
from avu.statistics.state import State
from avu.store.at_mode import AtMode, Choice, with_columns_of
from avu.store.draws import gaussian_like, moments_of
from avu.store.preprocessor import Draws, Snapshot
from avu.tables.numbers import grouped_rows
from avu.tables.table import MAX_CELLS, Table, check_limit
from avu.unlearners.amortized import Amortized
from avu.unlearners.expansion import Request
from avu.unlearners.policy import Policy
from avu.unlearners.unlearner import Cubic, Unlearner

if TYPE_CHECKING:
    import pandas as pd

# Chosen by hand for previews: a batch's matrices should stay in the cache, and a network has more.
_BATCH_ENTRIES, _MAX_BATCH, _NETWORK_MATRICES = 2**15, 128, 8
# A single row's error is at most about this share of the estimate that covers hard requests.
_TYPICAL_SHARE = 0.1


@dataclass(frozen=True, eq=False)
class Posterior:
    """The parameters' mean and covariance: in the raw columns' units, or unconstrained."""

    names: list[str]
    mean: NDArray[np.float64]
    covariance: NDArray[np.float64]


class _PosteriorAtMode(Posterior):
    """Its covariance can take gigabytes, so it is made when it is first read."""

    def __init__(self, state: AtMode):
        vars(self).update(
            names=state.preprocessor.names, mean=state.statistic.mean, _mode=state.statistic
        )

    @functools.cached_property
    def covariance(self) -> NDArray[np.float64]:
        return vars(self)["_mode"].covariance


@dataclass(frozen=True, eq=False)
class Preview:
    """The posterior without each row, or each group, in turn. That is the arrays' first axis.

    `influence` is KL(the posterior now || that one). Where the method failed it is infinite, and
    the mean and covariance are NaN. `labels` has the groups, the IDs or the rows' positions.
    For groups, `covariance` is empty if it would be past the limit on a table's cells.
    """

    names: list[str]
    mean: NDArray[np.float64]
    covariance: NDArray[np.float64]
    influence: NDArray[np.float64]
    labels: list[Any] = field(default_factory=list)

    def save_plot(self, path: str | os.PathLike[str], count: int = 30) -> None:
        """The `count` largest influences, as PNG, SVG or PDF. Failures come first, with no bar."""
        from avu.reports.plots import save_ranking  # slow to import

        top = np.argsort(-self.influence, kind="stable")[:count]
        bars = {i: (str(self.labels[i]), float(self.influence[i])) for i in top}
        try:
            save_ranking(Path(path), list(bars.values()), "KL to the posterior without it (nats)")
        except (OSError, ValueError) as error:
            raise InputError(f"cannot write {path} ({error})") from error


@dataclass(frozen=True, eq=False, repr=False)
class Certification:
    """`kl` is the exact KL(the model || the same fit on the retained rows), in nats.

    For a model that holds draws it is an estimate, from their mean and covariance. For a model at
    its mode it is the error of the point: half the squared distance to the refit, in the refit's
    Hessian. That limits no attacker. `release_kl` does, and it can be far larger.
    """

    kl: float
    certificates: tuple[Certificate, ...]
    _page: Report

    @property
    def release_kl(self) -> float | None:
        """The exact KL from one `release()` to a refit's, for a model at its mode with a noise."""
        of_release = (each for each in self.certificates if each.scope == ONE_RELEASE)
        return next((each.value for each in of_release if each.name == "kl_to_refit"), None)

    def __str__(self) -> str:
        first = self.certificates[0]
        label = title(first) if first.kind == "exact" else "Estimated KL to retraining"
        text = f"{label}: {self.kl:.3g} nats."
        if self.release_kl is not None:
            text += f" KL of one release to a refit's: {self.release_kl:.3g} nats."
        return text

    def __repr__(self) -> str:
        return f"<avu certification. {self}>"

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write the report as one self-contained page."""
        from avu.reports.page import report_page  # slow to import

        page = report_page(self._page)
        try:
            Path(path).write_text(page, encoding="utf-8")
        except OSError as error:
            raise InputError(f"cannot write {path} ({error.strerror})") from error


def _raw_root(state: Snapshot | AtMode) -> tuple[np.ndarray, np.ndarray]:
    """The Gaussian's mean in the raw columns' units, and a matrix R with R R' its covariance."""
    if isinstance(state, AtMode):
        return state.statistic.mean, state.statistic.root
    (matrix, shift), (mean, precision) = state.preprocessor.unscaling, state.statistic.posterior
    root = matrix @ np.linalg.inv(np.linalg.cholesky(precision)).T
    return np.asarray(matrix @ mean + shift), np.asarray(root)


def raw_posterior(state: Snapshot | AtMode) -> Posterior:
    if isinstance(state, AtMode):
        return _PosteriorAtMode(state)
    if state.draws is not None:
        return Posterior(
            state.preprocessor.names, *moments_of(state.preprocessor.to_raw(state.draws))
        )
    mean, root = _raw_root(state)
    return Posterior(state.preprocessor.names, mean, root @ root.T)


def one_draw(state: Snapshot | AtMode, seed: int | None) -> Float[np.ndarray, " d"]:
    secret = Secret.of_seed(seed)
    if state.draws is not None:
        draws = np.concatenate(state.draws)
        draw = state.preprocessor.to_raw(draws[int(secret.uniforms(1)[0] * len(draws))])
    else:
        mean, root = _raw_root(state)
        draw = mean + root @ secret.normals(len(mean))
    return without_last_bits(draw)


def release(state: Snapshot | AtMode, key: bytes, seed: int | None) -> Float[np.ndarray, " d"]:
    """Without a seed, the point and the model's `key` fix the noise."""
    if not (isinstance(state, AtMode) and (scale := state.preprocessor.settings.noise)):
        raise InputError("release needs a fit with learner='mode' and a noise; see also sample")
    mean = state.statistic.mean
    own = Secret(hmac.digest(key, mean.tobytes(), "sha256"))
    return gaussian_mechanism(mean, scale, own if seed is None else Secret.of_seed(seed))


def all_draws(state: Snapshot | AtMode, seed: int | None) -> Draws:
    """The stored ones, or fresh ones from the Gaussian."""
    if state.draws is not None:
        return state.draws
    normals = Secret.of_seed(seed).normals(CHAINS, 1000, state.statistic.mean.size)
    if isinstance(state, AtMode):
        return state.statistic.mean + normals @ state.statistic.root.T
    return np.asarray(state.statistic.posterior.draws(normals))


def summary(state: Snapshot) -> Gaussian:
    return state.statistic.posterior if state.draws is None else gaussian_like(state.draws)


def predictions(state: Snapshot | AtMode, table: Table, level: float) -> "pd.DataFrame":
    import pandas as pd  # slow to import

    if not 0 < level < 1:
        raise InputError(f"level must be between 0 and 1, not {level!r}")
    preprocessor, schema = state.preprocessor, state.preprocessor.schema
    if preprocessor.series:
        raise InputError("an autoregression does not forecast; read its posterior instead")
    table = schema.with_factors(table, with_target=False)
    scored = np.flatnonzero(~schema.incomplete(table, with_target=False))
    complete = table.take(scored) if len(scored) < len(table) else table
    if complete is not table:
        gaps = schema.gaps(table, with_target=False)
        first = table.where(*min((int(at.argmax()), name) for name, at in gaps.items() if at.any()))
        message = (
            f"{len(table) - len(scored)} rows have a missing value, so their predictions are NaN; "
            f"the first is {first}. A fit with --missing indicator scores such rows"
        )
        warnings.warn(message, AvuWarning, stacklevel=4)
    state, complete = (state, complete) if preprocessor.program else _with_unseen(state, complete)
    rows = state.preprocessor.design(state.preprocessor.schema.design(complete, None))
    result = pd.DataFrame(_predicted_columns(state, complete, rows, level), scored)
    result = result.reindex(pd.RangeIndex(len(table)))
    result.index = result.index if table.index is None else table.index
    if schema.id and schema.id in table.columns:
        name = f"{schema.id}_id" if schema.id in result else schema.id
        if name != schema.id:
            message = f"predict has a column {schema.id!r} of its own, so the IDs are in {name!r}"
            warnings.warn(message, AvuWarning, stacklevel=4)
        result.insert(0, name, table.text(schema.id))
    if label := schema.modelled_class(preprocessor.model):
        result.attrs["modelled_class"] = label
        result.columns.name = f"P({schema.target} = {label})"
    return result


def _with_unseen(state: Snapshot | AtMode, table: Table) -> tuple[Snapshot | AtMode, Table]:
    """One more level, whose parameters have their prior, stands for all of a column's new ones."""
    schema, columns = state.preprocessor.schema, {}
    levels = schema.levels
    for name, known in schema.levels.items():
        cells = schema.level_of_each(table, name)
        if len(new := np.flatnonzero(np.isin(cells, ["", *known], invert=True))):
            message = (
                f"{len(new)} rows have a level that the model lacks, whose effect comes from the "
                f"prior; the first is {cells[new[0]][:40]!r}, at {table.where(new[0], name)}"
            )
            warnings.warn(message, AvuWarning, stacklevel=5)
            levels[name].add(cells[new[0]])
            if schema.features[name] is not None:
                cells[new] = cells[new[0]]
                columns[name] = cells
    if levels == schema.levels:
        return state, table
    if isinstance(state, Snapshot):
        q = summary(state)
        plain = replace(state.statistic, mean=q.mean, precision=q.precision, higher=None)
        state = Snapshot(state.preprocessor, plain)
    table = replace(table, columns={**table.columns, **columns})
    return with_columns_of(schema.with_levels(levels), state), table


def _predicted_columns(
    state: Snapshot | AtMode, table: Table, rows: Rows, level: float
) -> dict[str, Array]:
    preprocessor = state.preprocessor
    if preprocessor.program:
        from avu.models.numpyro_checks import check_rows  # NumPyro is slow to import
        from avu.models.numpyro_prediction import predict_sites, with_stand_ins

        draws, (rows, unseen) = (
            np.concatenate(all_draws(state, 0)),
            with_stand_ins(preprocessor.program, rows),
        )
        for part, mask in unseen.items():
            message = (
                f"{mask.sum()} rows have a new {part.name!r}, whose effect comes from the prior"
            )
            warnings.warn(message, AvuWarning, stacklevel=5)
        check_rows(preprocessor.program, rows, table, draws[0], with_target=False)
        return predict_sites(preprocessor.program, draws, rows, unseen, level)
    if isinstance(state, AtMode):
        result = Prediction(*state.predicted(rows, level))
    else:
        result = predict(preprocessor.model, summary(state), rows, level)
    columns = dict(zip(("probability", "lower", "upper"), result, strict=True))
    if preprocessor.model.target == "binary" or preprocessor.schema.trials:
        return columns
    if preprocessor.model.target == "classes":
        labels = enumerate(preprocessor.schema.classes or [])
        return {f"{label}:{key}": columns[key][:, i] for i, label in labels for key in columns}
    names = ("mean", "lower", "upper", "outcome_lower", "outcome_upper")
    if isinstance(state, AtMode):  # its noise is not fitted
        return dict(zip(names, result, strict=False))
    outcomes: Any = ()
    if isinstance(preprocessor.model, Dispersed):
        outcomes = outcome_interval(preprocessor.model, summary(state), rows, level)
    elif preprocessor.model.packaged:
        outcomes = _matched_interval(state, result, level)
    parts = (
        np.array([*result, *outcomes]) * preprocessor.scaling.scale[-1]
        + preprocessor.scaling.centre[-1]
    )
    return dict(zip(names, parts, strict=False))


def _matched_interval(state: Snapshot, result: Prediction, level: float) -> tuple[PerRow, PerRow]:
    """For a new outcome: a normal or a negative binomial with the predictive mean and variance."""
    from scipy.stats import nbinom  # slow to import

    z = scipy.special.ndtri((1 + level) / 2)
    if state.preprocessor.model.target == "count":
        size = 1 / np.expm1((np.log(result.upper / result.lower) / (2 * z)) ** 2).clip(1e-9)
        return nbinom.ppf([[(1 - level) / 2], [(1 + level) / 2]], size, size / (size + result.mean))
    q = summary(state)
    variance = np.exp(2 * q.mean[-1] + 2 * float(q.covariance[-1, -1]))
    reach = np.sqrt((result.upper - result.mean) ** 2 + z**2 * variance)
    return result.mean - reach, result.mean + reach


def preview(
    state: Snapshot | AtMode, table: Table, raw: Rows, policy: Any, by: str | None
) -> Preview:
    """The prior stays as it is, so a standardised column keeps its scale."""
    preprocessor, size = state.preprocessor, state.preprocessor.n_parameters
    if (
        state.draws is not None
        or preprocessor.series
        or policy.refits
        or getattr(policy, "reads_retained", 0)
    ):
        raise InputError(
            "preview needs a Gaussian posterior, independent rows and a method that needs no "
            "retained rows; for draws, cross_validate gives each fold's influence"
        )
    ids = preprocessor.schema.ids(table)
    labels = (table.positions if ids is None else ids).tolist()
    members = list(np.arange(len(table))[:, None])
    if by is None:
        check_limit(len(raw.y) * size**2, MAX_CELLS, "entries of covariances", "preview fewer rows")
    else:
        found, members = grouped_rows(table, by)
        labels = found.tolist()
    if (
        isinstance(state, Snapshot)
        and by is None
        and not (preprocessor.program and preprocessor.program.sparse)
    ):
        return replace(_preview_rows(state, raw, policy), labels=labels)
    each = _without_at_mode(state, policy) if isinstance(state, AtMode) else _without(state, policy)
    kept = len(members) * (len(members) * size**2 <= MAX_CELLS)
    arrays = np.full((len(members), size), np.nan), np.full((kept, size, size), np.nan)
    result = Preview(preprocessor.names, *arrays, np.full(len(members), np.inf), labels)
    for i, rows in enumerate(progress_bar("previewing", iterable=members)):
        if found := each(raw.take(rows)):
            posterior, result.influence[i] = raw_posterior(found[0]), found[1]
            result.mean[i], result.covariance[i : i + 1] = posterior.mean, posterior.covariance
    return result


def _without_at_mode(state: AtMode, choice: Choice) -> Callable[[Rows], Any]:
    """The influence is half the squared step, in the present Hessian."""
    mode, precision = state.statistic, state.statistic.inverse.inverse()

    def without(rows: Rows) -> tuple[AtMode, float]:
        new = point.unlearn(mode, rows, choice.step(mode))[0]
        step = new.w - mode.w
        return replace(state, statistic=new), (step * precision.times(step)).sum() / 2

    return without


def _without(state: Snapshot, policy: Policy) -> Callable[[Rows], Any]:
    preprocessor, old = state.preprocessor, state.statistic

    def without(raw: Rows) -> tuple[Snapshot, float] | None:
        request = Request(
            preprocessor.scaled(raw).padded(request_size(len(raw.y))), preprocessor.prior
        )
        new, info, *_ = policy.served(
            preprocessor.model, old, request, preprocessor.without(raw).empty_groups
        )
        return None if info.status else (Snapshot(preprocessor, new), float(F.kl(old, new)))

    return without


@one_blas_thread()
def _preview_rows(state: Snapshot, raw: Rows, policy: Policy) -> Preview:
    preprocessor, statistic, size = state.preprocessor, state.statistic, state.statistic.mean.size
    fallback = policy.objection(preprocessor.model, statistic, np.ones(1))
    unlearner = policy.serving(preprocessor.model, statistic, fallback)
    for note in policy.notes(preprocessor.model, statistic, fallback):
        warnings.warn(note, AvuWarning, stacklevel=5)
    rows, shared = preprocessor.scaled(raw), jax.device_put((statistic, preprocessor.unscaling))

    def served(method: Unlearner, rows: Rows) -> list[Any]:
        matrices = _NETWORK_MATRICES if isinstance(method, Amortized) else 1
        batch = max(1, min(_BATCH_ENTRIES // size**2, _MAX_BATCH) // matrices)
        batch = 1 if isinstance(statistic.higher, Sketch) else batch
        calls = (
            (preprocessor.model, method, *shared, part.padded(batch)) for part in rows.pieces(batch)
        )
        results = zip(*side_by_side(_each, calls), strict=True)
        return [np.concatenate(part)[: len(rows.y)] for part in results]

    if (
        policy.weights
        or unlearner.name != "avu"
        or not isinstance(statistic.higher, DenseThirdOrder)
    ):
        return Preview(preprocessor.names, *served(unlearner, rows)[:3])
    # The network runs only where it may move the cubic step by more than a fit's own error.
    *parts, remainder = served(Cubic(), rows)
    if len(hard := np.flatnonzero(~(remainder < FIT_ERROR))):
        for part, finer in zip(parts, served(unlearner, rows.take(hard)), strict=False):
            part[hard] = finer
    return Preview(preprocessor.names, *parts)


@compiled(0)
def _each(
    model: Family, unlearner: Unlearner, statistic: State, to_raw: Affine, rows: Rows
) -> tuple[Vectors, Matrices, PerRow, PerRow | float]:
    def of(row: Rows) -> tuple[Vector, Matrix, Scalar, Scalar | float]:
        erased = jax.tree.map(lambda part: part[None], row)
        _, info = F.unlearn(model, statistic, erased, unlearner=unlearner)
        q, (matrix, shift) = info.posterior, to_raw
        kl = jnp.where(info.converged, F.kl(statistic, q), jnp.inf)
        failed = jnp.where(jnp.isfinite(kl), 0.0, jnp.nan)
        root = inverse_factor(q.precision) @ matrix.T
        mean, covariance = matrix @ q.mean + shift, root.T @ root
        remainder: Scalar | float = np.inf
        if isinstance(unlearner, Cubic) and info.remainder:
            remainder = _TYPICAL_SHARE * info.remainder.size**2
        return mean + failed, covariance + failed, kl, remainder + failed

    return jax.vmap(of)(rows)
