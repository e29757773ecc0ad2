"""A full fit: from a table and the user's choices to a preprocessor, a posterior and T(D)."""

import functools
import numbers
import secrets
import warnings
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from avu import functional as F
from avu.certificates.certificate import Retraining
from avu.core.arrays import Status, require_ok
from avu.core.errors import AvuWarning, InputError
from avu.core.gaussian import Gaussian
from avu.core.progress import progress_bar
from avu.core.rows import CHUNK, Rows
from avu.core.user_code import instance_of, names_code
from avu.learners.hierarchical import fit_groups, like_draws, mean_field_start, slopes_of
from avu.learners.nuts import CHAINS
from avu.learners.saddles import off_saddles
from avu.learners.streaming import Blocks, Streaming
from avu.learners.variational import FIT_ERROR, Fit, Variational
from avu.mode import point
from avu.models.autoregressive import Autoregressive
from avu.models.catalogue import Custom, Likelihood, NumPyroModel, from_numpyro
from avu.models.family import Family
from avu.models.glm import GeneralisedLinear
from avu.statistics.sketch import MAX_ENTRIES, MAX_SKETCHED_PARAMETERS, largest_rank
from avu.statistics.state import MAX_CUBIC_PARAMETERS, State, Statistic
from avu.store.at_mode import AtMode
from avu.store.degenerate import refuse_degenerate
from avu.store.draws import MAX_DRAWS, MIN_DRAWS, exact_draws, gaussian_like, import_draws
from avu.store.preprocessor import Preprocessor, Snapshot, built_in
from avu.store.row_index import RowIndex
from avu.store.settings import HEADS, Settings
from avu.tables.inference import (
    Roles,
    check_totals,
    infer_columns,
    infer_schema,
    renewed,
    require_one_spelling,
)
from avu.tables.schema import Schema
from avu.tables.table import MAX_CELLS, MAX_PARAMETERS, Table, check_limit, each_part, sliced, whole
from avu.unlearners.hierarchical import grouped_state

# A built-in model's name, "file.py:name", a `Likelihood`, or what `from_numpyro` returns.
ModelLike: TypeAlias = str | NumPyroModel | Likelihood
_Resolved: TypeAlias = str | NumPyroModel | Custom

# Chosen by hand, to keep a long fit quick: the most products that `auto` spends on a sketch.
_AUTO_WORK = 10**12
# A fit must reach FIT_ERROR, and goes on to `_AIM` where rounding allows. Both are chosen by hand.
_AIM, _ROUGH = 1e-14, 1e-7
# Erasing an outlier magnifies what a fit left undone. So a stored fit goes on until rounding stalls
# it, if a pass takes no more than so many products.
_STALLED, _CHEAP_PASS = 1e-28, 2 * 10**8
# The rank that stands for the whole third derivative.
_DENSE = -1
# A fit at the mode takes its rows in parts of about 16 MB, and holds up to 512 MB of them.
_PART_CELLS, _RESIDENT_CELLS = 2**21, 2**26
_NARROWER = "choose fewer columns with --features"


class Sampling(NamedTuple):
    """Draws of the exact posterior: `given` ones, or `per_chain` new ones, or none."""

    per_chain: int = 0
    seed: int = 0
    given: Any = None

    @classmethod
    def secret(cls, per_chain: int) -> Self:
        return cls(per_chain, secrets.randbits(63))

    @classmethod
    def of(cls, learner: str, draws: Any, seed: int | None) -> Self:
        """Without a seed, the draws take a secret one."""
        if seed is None:
            return cls.of(learner, draws, 0)._replace(seed=cls.secret(0).seed)
        if learner not in ("variational", "nuts", "mode"):
            raise InputError(f"unknown learner {learner!r}; choose variational, nuts or mode")
        if learner == "mode" and draws is not None:
            raise InputError("learner='mode' keeps a point, and no draws")
        if not (isinstance(seed, numbers.Integral) and 0 <= int(seed) < 2**31):
            raise InputError(f"seed must be a whole number from 0 to 2^31, not {seed!r}")
        if draws is None:
            return cls(1000 if learner == "nuts" else 0, int(seed))
        if not isinstance(draws, numbers.Integral):
            return cls(0, int(seed), draws)
        if not MIN_DRAWS <= int(draws) <= MAX_DRAWS:
            raise InputError(f"draws must be from {MIN_DRAWS} to {MAX_DRAWS:,}, not {draws}")
        return cls(-(-int(draws) // CHAINS), int(seed))


class Prepared(NamedTuple):
    """`tables` have only the rows that the fit covers, and `raw` is those rows encoded."""

    preprocessor: Preprocessor
    tables: Iterable[Table]
    raw: Iterable[Rows]

    @classmethod
    def of(cls, settings: Settings, schema: Schema, tables: Iterable[Table], model: Family) -> Self:
        if (renamed := schema.without_lost_references()) is not schema:
            schema, tables = renamed, each_part(renamed.with_factors, tables)
        size = schema.sized(model).n_parameters(schema.n_columns)
        _check_width(settings, size)
        tables = in_parts(tables, schema) if settings.at_mode else tables
        lengths = list(map(len, tables))
        check_limit(max(lengths) * schema.n_columns, MAX_CELLS, "encoded cells", _NARROWER)
        raw = each_part(lambda table: schema.encode(table, schema.sized(model)), tables)
        raw = resident(raw, sum(lengths) * schema.n_columns) if settings.at_mode else raw
        return cls(
            Preprocessor.of(settings, schema, raw, None if model.packaged else model), tables, raw
        )

    def fitted(self, sampling: Sampling) -> Snapshot | AtMode:
        if self.preprocessor.settings.at_mode:
            return AtMode.fitted(self.preprocessor, self.raw)
        return fit_state(self.preprocessor, self.raw, sampling)

    def fitted_and_indexed(
        self, sampling: Sampling, key: bytes
    ) -> tuple[Snapshot | AtMode, RowIndex]:
        """Hashing needs only Python, and a fit mostly waits for XLA, so they run side by side."""
        with ThreadPoolExecutor(1) as pool:
            index = pool.submit(self.indexed, key)
            return self.fitted(sampling), index.result()

    def indexed(self, key: bytes) -> RowIndex:
        return RowIndex.of(key, self.preprocessor.schema, zip(self.tables, self.raw, strict=True))


def _check_width(settings: Settings, size: int) -> None:
    has_mode = settings.model in (*HEADS, "linear") and not settings.at_mode
    hint = f"learner='mode' fits up to {point.MAX_PARAMETERS:,} and erases rows far quicker"
    limit = point.MAX_PARAMETERS if settings.at_mode else MAX_PARAMETERS
    check_limit(
        size, limit, "parameters", f"{_NARROWER}, or note that {hint}" if has_mode else _NARROWER
    )
    if has_mode and size > MAX_SKETCHED_PARAMETERS:
        message = f"a Gaussian posterior of {size:,} parameters is slow; {hint}"
        warnings.warn(message, AvuWarning, stacklevel=2)


def in_parts(tables: Iterable[Table], schema: Schema) -> Iterable[Table]:
    return sliced(tables, max(CHUNK, _PART_CELLS // schema.n_columns))


def resident(raw: Iterable[Rows], n_cells: int) -> Iterable[Rows]:
    """A fit at the mode reads its rows many times, so they stay in memory if they are few."""
    contiguous = each_part(lambda rows: rows.each(np.ascontiguousarray), raw)
    return list(contiguous) if n_cells <= _RESIDENT_CELLS else contiguous


def resolved_model(model: Any) -> _Resolved:
    if likelihood := instance_of(Likelihood, model):
        return Custom.of(likelihood)
    return from_numpyro(model) if callable(model) or names_code(model) else model


def name_of(model: _Resolved) -> str:
    """As a model's settings have it. What is no model at all is refused here."""
    if isinstance(model, Custom | NumPyroModel):
        return model.name
    built_in(model)
    return model


def with_code(preprocessor: Preprocessor, model: _Resolved) -> Preprocessor:
    """A loaded preprocessor with its code, once that is shown to be the code that was fitted."""
    name = preprocessor.settings.model
    if isinstance(model, Custom) and isinstance(preprocessor.model, Custom):
        if not model.matches(preprocessor.model):
            raise InputError(f"this is not the code of the {name} model that was fitted")
        return replace(
            preprocessor, own_model=replace(preprocessor.model, likelihood=model.likelihood)
        )
    if preprocessor.program is None or not isinstance(model, NumPyroModel):
        if model != name or preprocessor.own_model:
            raise InputError(f"the file holds a {name} model, not the one named")
        return preprocessor
    from avu.models.numpyro_identity import require_same_function  # NumPyro is slow to import

    program = replace(preprocessor.program, function=model.function)
    require_same_function(program)
    return replace(preprocessor, own_model=program)


def target_of(target: str | None, model: _Resolved, formula: str | None = None) -> str:
    if formula is not None:
        return target or ""
    if target is None and isinstance(model, NumPyroModel) and model.observed:
        return model.observed[0]
    if target is None:
        raise InputError("name the column to predict, with --target or --formula")
    return target


def prepare(parts: Iterable[Table], roles: Roles, model: _Resolved, settings: Settings) -> Prepared:
    """Work out what the columns mean, check them, and sum them."""
    if settings.at_mode and roles.trials:
        raise InputError("learner='mode' takes no trials; give each trial a row")
    if settings.at_mode and roles.formula is not None:
        raise InputError("learner='mode' takes no formula; put its terms in the table")
    if isinstance(model, NumPyroModel):
        _require_plain(roles, "a NumPyro model")
        from avu.models.numpyro_binding import bind  # NumPyro is slow to import

        settings = Settings(model.name, 1.0, False, settings.statistic)
        program, schema, table, raw = bind(model, whole(parts), roles)
        return Prepared(Preprocessor.of(settings, schema, [raw], program), [table], [raw])
    likelihood = model if isinstance(model, Custom) else built_in(model)
    if not isinstance(likelihood, Autoregressive):
        return Prepared.of(settings, *infer_schema(parts, likelihood, roles), likelihood)
    table = whole(parts)
    schema, (table,) = infer_columns([table], likelihood, *_series_roles(table, roles))
    raw = schema.encode(table, likelihood)
    _require_times(schema, table, raw)
    return Prepared(Preprocessor.of(settings, schema, [raw]), [table], [raw])


def prepare_retained(preprocessor: Preprocessor, parts: Iterable[Table]) -> Prepared:
    """For rows that are in the model, as its schema has read them."""
    schema = preprocessor.schema
    if not preprocessor.program:  # its parameters are tied to its levels, however those were read
        if (fresh := renewed(schema, parts)) != schema:
            schema, parts = fresh, each_part(fresh.with_factors, parts)
        schema = schema.with_levels_of(parts, preprocessor.model)
    return Prepared.of(preprocessor.settings, schema, parts, preprocessor.model)


def indexed_as_before(preprocessor: Preprocessor, new: Prepared, key: bytes) -> RowIndex | None:
    """The new rows' hashes by the preprocessor's rules, if those differ, to tell which rows changed."""
    old, fresh = preprocessor.schema, new.preprocessor.schema
    if (old.rules, old.drops_tails) != (fresh.rules, fresh.drops_tails):
        with suppress(InputError):
            parts = each_part(old.with_factors, new.tables)
            schema = old.with_levels_of(parts, None if preprocessor.program else preprocessor.model)
            model = schema.sized(new.preprocessor.model)
            return RowIndex.of(key, schema, ((own, schema.encode(own, model)) for own in parts))
    return None


def prepare_again(preprocessor: Preprocessor, parts: Iterable[Table]) -> Prepared:
    """For a table that may have other rows, levels and classes than the model."""
    schema, settings = preprocessor.schema, preprocessor.settings
    if not (preprocessor.program or preprocessor.series):
        schema = renewed(schema, parts)
        parts = _screened(schema, parts)
        found = schema.with_levels_of(parts, preprocessor.model)
        _require_old_spellings(parts, found, preprocessor.schema)
        if preprocessor.model.ordered and not set(found.classes or ()) <= set(schema.classes or ()):
            raise InputError("the table has a new class, whose order is not known; fit afresh")
        return Prepared.of(settings, found, parts, preprocessor.model)
    model: _Resolved = settings.model
    roles = Roles(schema.target, schema.id, missing=schema.missing)
    if preprocessor.program:
        layout, spans = preprocessor.program.layout, schema.spans.items()
        model = NumPyroModel(preprocessor.program.code, layout.observed, layout.temperature)
        shared = [a for a in layout.arguments if a.kind == "matrix" and a.name not in schema.widths]
        features = [name for a in shared for name, (at, _) in spans if a.start <= at < a.stop]
        text = [name for name, levels in schema.features.items() if levels is not None]
        roles = replace(roles, features=features if shared else None, categorical=text)
    return prepare(parts, roles, model, settings)


def admitted(state: Snapshot | AtMode, table: Table) -> tuple[Schema, Table, Rows]:
    """New rows, checked as a fit checks them, with a schema that has their levels too."""
    preprocessor, schema = state.preprocessor, state.preprocessor.schema
    (table,) = _screened(schema, [table])
    if state.draws is None and not preprocessor.program:
        schema = schema.with_levels(schema.levels_in(table, schema.levels), table)
        _require_old_spellings([table], schema, preprocessor.schema)
        limit = point.MAX_PARAMETERS if preprocessor.settings.at_mode else MAX_PARAMETERS
        check_limit(
            preprocessor.model.n_parameters(schema.n_columns), limit, "parameters", _NARROWER
        )
    check_limit(len(table) * schema.n_columns, MAX_CELLS, "encoded cells", "add fewer at once")
    unknown = "is new to this model, so refit on the whole table with --allow-changes"
    raw = schema.encode(table, preprocessor.model, unknown)
    if preprocessor.program and len(table):
        from avu.models.numpyro_checks import check_rows  # NumPyro is slow to import

        check_rows(preprocessor.program, raw, table, state.statistic.mean)
    return schema, table, raw


def _screened(schema: Schema, parts: Iterable[Table]) -> Iterable[Table]:
    parts = schema.complete_parts(each_part(schema.with_factors, parts))
    check_totals(parts, schema)
    return parts


def _require_old_spellings(parts: Iterable[Table], new: Schema, old: Schema) -> None:
    remedy = "fit afresh with --categorical"
    for name, levels in new.features.items():
        require_one_spelling(parts, name, levels or [], remedy, old.features[name] or [])


def _require_plain(roles: Roles, model: str) -> None:
    """These shape a design matrix or weigh its rows, and such a model has none."""
    given = {
        "formula": roles.formula is not None,
        "weights": roles.weights is not None,
        "indicator of gaps": roles.missing == "indicator",
    }
    if unsuited := [name for name, used in given.items() if used]:
        raise InputError(f"{model} takes no {unsuited[0]}")


def _series_roles(table: Table, roles: Roles) -> tuple[Roles, list[str]]:
    _require_plain(roles, "an autoregression")
    roles = roles.resolved(table)
    if roles.id is None or roles.id == roles.target:
        raise InputError("an autoregression needs the column of time steps as its ID")
    if roles.features or roles.offset or roles.trials or roles.missing == "keep":
        raise InputError("an autoregression reads only its target and its time steps")
    return replace(roles, categorical=()), [roles.id]


def _require_times(schema: Schema, table: Table, raw: Rows) -> None:
    ids = table.text(str(schema.id)).tolist()
    if not schema.numeric_target:
        raise InputError(f"the target {schema.target!r} must be numeric")
    first = np.unique(raw.x[:, 1], return_index=True)[1]
    repeated = np.isin(np.arange(len(ids)), first, invert=True)
    for row, text in enumerate(ids):
        if schema.features[str(schema.id)] or text != str(int(raw.x[row, 1])) or repeated[row]:
            raise InputError(
                f"{table.where(row, schema.id)}: {text!r} is not a time step of its own; "
                "number the steps with distinct whole numbers"
            )


def fit_state(
    preprocessor: Preprocessor, raw: Iterable[Rows], sampling: Sampling, as_guide: bool = False
) -> Snapshot:
    """A fit `as_guide` is not stored. It may be rough, and keeps third derivatives if it can."""
    per_chain, seed, given = sampling
    rank, draws, start = chosen_rank(preprocessor, raw, as_guide), None, None
    if given is not None or per_chain:
        rows = preprocessor.scaled(whole(raw)).padded()
    if given is not None:
        draws = import_draws(given, preprocessor, rows)
        if preprocessor.program and preprocessor.program.sparse:
            start = like_draws(preprocessor.program.sparse, np.concatenate(draws))
        elif draws[..., 0].size >= 10 * draws.shape[-1]:
            start = gaussian_like(draws)
    statistic = Statistic("cubic" if rank else "gaussian", rank=max(rank, 0))
    aim = (
        _STALLED if preprocessor.sums.n_rows * preprocessor.n_parameters**2 <= _CHEAP_PASS else _AIM
    )
    state, fit = _learned(preprocessor, raw, statistic, start, _ROUGH if as_guide else aim)
    # Draws need a Gaussian only as a rough guide, and one that spans a saddle will do.
    rough = [Status.NOT_CONVERGED] + [Status.SADDLE] * (given is not None or per_chain > 0)
    if not (as_guide and fit.status in rough):
        if fit.status != Status.OK and not preprocessor.program:
            refuse_degenerate(preprocessor, raw)
        require_ok(fit.status, "the fit")
    if per_chain:
        draws = exact_draws(preprocessor, rows, state.posterior, per_chain, seed)
    return Snapshot(preprocessor, replace(state, n_rows=np.array(preprocessor.total_weight)), draws)


def chosen_rank(preprocessor: Preprocessor, raw: Iterable[Rows], as_guide: bool) -> int:
    """The number of slices in a sketch, or 0 for no third derivative, or `_DENSE`.

    Third derivatives that outnumber the table's own cells might determine its rows.
    """
    size, wanted = preprocessor.prior.mean.size, preprocessor.settings.statistic
    n_rows, n_cells = (
        preprocessor.sums.n_rows,
        preprocessor.sums.n_rows * (len(preprocessor.schema.terms) + 1),
    )
    sketches = isinstance(preprocessor.model, GeneralisedLinear) and not as_guide
    if wanted == "gaussian":
        return 0
    if preprocessor.program and preprocessor.program.sparse and wanted in ("auto", "cubic"):
        n_cells = n_rows * (
            len(preprocessor.schema.features) + 1 + sum(preprocessor.schema.widths.values())
        )
        few = preprocessor.program.n_nonzero_third_sums(whole(raw)) <= n_cells
        return _DENSE if few or as_guide or wanted == "cubic" else 0
    if wanted == "cubic":
        limit = int(MAX_ENTRIES ** (1 / 3)) if sketches else MAX_CUBIC_PARAMETERS
        check_limit(size, limit, "parameters with the cubic statistic", "leave it as auto")
        return size if size > MAX_CUBIC_PARAMETERS else _DENSE
    if wanted == "sketch" and not as_guide:
        check_limit(size, MAX_SKETCHED_PARAMETERS, "parameters with a sketch", "leave it as auto")
        if not (sketches and (rank := largest_rank(size, n_cells))):
            raise InputError(
                "a sketch needs a model with one linear predictor, such as logistic or poisson, "
                "and at least twice as many rows as parameters"
            )
        return rank
    if size <= MAX_CUBIC_PARAMETERS:
        n_sums = 0 if as_guide else preprocessor.model.n_third_sums(preprocessor.n_columns)
        if preprocessor.program:  # its zeros do not count, so neither do those of a text column
            n_cells = n_rows * (len(preprocessor.schema.features) + 1)
            n_sums = (
                preprocessor.program.n_nonzero_third_sums(whole(raw))
                if n_sums > n_cells
                else n_sums
            )
        return _DENSE if n_sums <= n_cells else 0
    if sketches and size <= MAX_SKETCHED_PARAMETERS:
        return min(largest_rank(size, n_cells), _AUTO_WORK // (n_rows * size**2))
    return 0


def retrain(preprocessor: Preprocessor, raw: Rows) -> Retraining:
    _, fit = _learned(preprocessor, [raw], Statistic("gaussian"), None, _AIM)
    require_ok(fit.status, "the fit")
    return Retraining(
        preprocessor.model,
        Variational(),
        preprocessor.prior,
        preprocessor.scaled(raw).padded(),
        fit,
    )


def _learned(
    preprocessor: Preprocessor,
    raw: Iterable[Rows],
    statistic: Statistic,
    start: Gaussian | None,
    aim: float,
) -> tuple[State, Fit]:
    model, prior = preprocessor.model, preprocessor.prior
    with progress_bar("fitting", unit=" passes") as bar:

        def on_pass(norm: float) -> None:
            bar.set_postfix(gradient=f"{norm:.0e}", refresh=False)
            bar.update()

        if preprocessor.program:
            slopes = slopes_of(model, whole(raw).padded())
            start = start or mean_field_start(slopes, prior.mean)
            if groups := preprocessor.program.sparse:
                search = functools.partial(fit_groups, groups, slopes, aim=aim, on_pass=on_pass)
                fit = off_saddles(search(start), slopes, search)
                n_rows = np.array(preprocessor.total_weight)
                return grouped_state(groups, slopes, fit, prior, n_rows, statistic.rung), fit
        blocks = Blocks(
            each_part(preprocessor.scaled, raw), preprocessor.sums.n_rows, preprocessor.n_columns
        )
        learner = Streaming(aim, acceptable=FIT_ERROR, on_pass=on_pass)
        return F.learn(
            model, blocks, prior=prior, learner=learner, start=start, statistic=statistic
        )
