"""The public face of a stored model: `fit`, `load` and `FittedModel`."""

import os
import secrets
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from avu.core.compilation import double_precision
from avu.core.errors import InputError, warn
from avu.store import fitting, readout
from avu.store.certification import Certification, certification
from avu.store.draws import Sampling, export_draws
from avu.store.escalation import Tolerance
from avu.store.fitting import ModelLike
from avu.store.ledger import UPGRADE, Ledger, Receipt
from avu.store.model_file import read_ledger, write_ledger
from avu.store.posterior import Posterior
from avu.store.predictions import predictions
from avu.store.preview import Preview, preview
from avu.store.recognition import check_reference, holds, recognise, requested, require_retained
from avu.store.refitting import refit, refit_as_it_stands
from avu.store.requests import add, erase
from avu.store.row_index import RowIndex
from avu.store.settings import Settings
from avu.store.transaction import Transaction
from avu.tables.inference import Roles
from avu.tables.reading import read_as_it_is, read_parts, read_table
from avu.unlearners.amortized import Weights
from avu.unlearners.erasure import UpdateRule
from avu.unlearners.methods import DEFAULT, Method

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

PathLike: TypeAlias = str | os.PathLike[str]
# A pandas or polars frame, a path, or what `read_table` returns.
TableLike: TypeAlias = Any


class FittedModel:
    """A Bayesian model that can forget rows. Get one from `fit` or `load`.

    A call that raises changes nothing.
    """

    def __init__(self, ledger: Ledger):
        self._ledger, self._updating = ledger, threading.Lock()

    def __repr__(self) -> str:
        prep = self._ledger.snapshot.preprocessor
        sizes = f"{self.n_rows} rows, {prep.n_parameters} parameters"
        return f"<avu {prep.model.name} model of {outcome(self)}: {sizes}>"

    def __contains__(self, id: object) -> bool:
        """Whether the model holds any row with this ID."""
        with self._updating:
            identity = self._ledger.snapshot.preprocessor.schema.identity
            return holds(self._ledger, *identity.of_values([id]))

    @property
    def classes(self) -> list[str] | None:
        """The target's classes in the model's order, if it has any. Logistic models the last."""
        classes = self._ledger.snapshot.preprocessor.schema.classes
        return list(classes) if classes else None

    @property
    def n_rows(self) -> int:
        return self._ledger.snapshot.preprocessor.sums.n_rows

    @property
    def posterior(self) -> Posterior:
        return self._ledger.snapshot.posterior

    @property
    def statistic(self) -> str:
        """What is stored of the rows: "cubic", "sketch", "gaussian" or "mode"."""
        return self._ledger.snapshot.statistic

    @property
    def kl_estimate(self) -> float:
        """An upper estimate, not a bound, of the KL to retraining since the last full fit."""
        return self._ledger.snapshot.kl_estimate

    @property
    def receipts(self) -> tuple[Receipt, ...]:
        return self._ledger.log

    @double_precision()
    def forget(
        self,
        rows: TableLike = None,
        method: str | UpdateRule | Weights = "avu",
        tolerance: float | None = None,
        retained: TableLike | None = None,
        *,
        unlearner: PathLike | None = None,
        dry_run: bool = False,
        neighbours: TableLike | None = None,
        ids: Any = None,
        source: TableLike | None = None,
        unknown: str = "refuse",
        reference: str | None = None,
    ) -> Receipt:
        """Erase rows, in place.

        Args:
            rows: As they were fitted, ID and target included.
            method: A method's name, an `UpdateRule`, or a network from `functional.load_unlearner`.
            tolerance: The most that `kl_estimate` may reach, in nats. By default it is 1 for the
                default method, and there is none for another. Past it, the model is refitted if
                `retained` or `source` holds the rows that stay. Otherwise `ToleranceError` is
                raised. A model at its mode is polished on those rows instead of refitted.
            retained: Exactly the rows that stay. A model at its mode is also polished on them if
                its bound would be infinite.
            unlearner: A run folder, whose network replaces the shipped one.
            dry_run: Change nothing.
            neighbours: For an autoregression, the rows around the erased ones.
            ids, source: In place of `rows`: all the rows of these IDs, looked up in a table.
                `ids` is one, a collection, or the `Path` of a file with one on each line.
            unknown: "refuse" the request if part of it is not in the model, or "skip" that part.
                A row that was edited since it was learnt is never skipped.
            reference: Your own, such as a ticket's number. The log keeps it for good, so one that
                holds an ID of the request is refused.

        Returns:
            The receipt.
        """
        chosen = self._method(method, unlearner)
        rest = None if retained is None else read_parts(retained)
        allowed = Tolerance(tolerance, chosen.name == DEFAULT, rest, source)
        near = None if neighbours is None else read_as_it_is(neighbours)
        with self._updating:
            erased = requested(self._ledger, rows, ids, source, unknown, reference)
            return self._commit(
                erase(self._ledger, erased, chosen, allowed, near), reference, dry_run
            )

    @double_precision()
    def learn(
        self,
        rows: TableLike,
        method: str | UpdateRule | Weights = "avu",
        tolerance: float | None = None,
        *,
        unlearner: PathLike | None = None,
        dry_run: bool = False,
        reference: str | None = None,
    ) -> Receipt:
        """Add rows, in place, by the update of `forget` with the opposite sign.

        Args:
            rows: With the columns of the fit. They may have new categories, but no new class.
            method, unlearner, dry_run, reference: As for `forget`.
            tolerance: Raise `ToleranceError` if `kl_estimate` would pass it. By default it is 1 nat
                for the default method, and there is none for another.

        Returns:
            The receipt.
        """
        chosen, table = self._method(method, unlearner), read_table(rows)
        allowed = Tolerance(tolerance, chosen.name == DEFAULT)
        with self._updating:
            check_reference(self._ledger, reference, table)
            return self._commit(add(self._ledger, table, chosen, allowed), reference, dry_run)

    @double_precision()
    def preview(
        self, rows: TableLike, method: str | UpdateRule | Weights = "avu", *, by: str | None = None
    ) -> Preview:
        """The posterior without each row in turn, under the same prior. Nothing changes.

        For single rows the network runs only where the "cubic" step's estimated error is above
        1e-10 nats.

        Args:
            rows, method: As for `forget`.
            by: A column of `rows`. Each of its groups is left out in turn, as they first appear.

        Returns:
            Each row's posterior, and its influence.
        """
        table = read_table(rows)
        with self._updating:
            ledger, raw = self._ledger, recognise(self._ledger, table, remedy="").rows
        return preview(ledger.snapshot, table, raw, self._method(method), by)

    @double_precision()
    def refit(
        self, retained: TableLike, *, allow_changes: bool = False, reference: str | None = None
    ) -> Receipt:
        """Fit again, which resets the estimate and keeps the log.

        Args:
            retained: Exactly the rows that are in the model.
            allow_changes: Accept the table as it stands, and count rows added, changed and gone.
                A stale table then brings erased rows back, and the model cannot tell.
            reference: As for `forget`.

        Returns:
            The receipt.
        """
        with self._updating:
            again = refit_as_it_stands if allow_changes else refit
            return self._commit(again(self._ledger, read_parts(retained)), reference)

    @double_precision()
    def predict(self, rows: TableLike, level: float = 0.95) -> "pd.DataFrame":
        """Probabilities or means, with central credible intervals.

        Args:
            rows: Their features, and their IDs if those are wanted in the result.
            level: The probability inside each interval.

        Returns:
            A line for each row, under a pandas frame's own index. A category that the model lacks
            is scored from the prior, and a gap that it cannot fill gives NaN. Both warn.
            Two classes give `probability`, `lower` and `upper`, for the class in
            `attrs["modelled_class"]`, and more give `class:probability` and so on. Numbers give
            `mean`, and `outcome_lower` and `outcome_upper` too, which for "linear" and "poisson"
            match two moments. An ID column named like an output becomes `lower_id`, and so on.
        """
        return predictions(self._ledger.snapshot, read_table(rows), level)

    def sample(self, seed: int | None = None) -> NDArray[np.float64]:
        """One draw of the parameters, in the order of `posterior.names`.

        It is what a KL certificate protects, while `seed` is secret.
        """
        return readout.one_draw(self._ledger.snapshot, seed)

    def release(self, seed: int | None = None) -> NDArray[np.float64]:
        """The point plus the noise that was set at the fit, in the order of `posterior.names`.

        It is what a receipt's `kl_bound` protects. Without a `seed` it is the same until the point
        changes, so asking again costs nothing. Each seed must stay secret, and costs that KL again.
        """
        return readout.release(self._ledger.snapshot, self._ledger.key, seed)

    @double_precision()
    def to_arviz(self, seed: int | None = None) -> "xr.DataTree":
        """The stored draws as ArviZ data. A Gaussian posterior is sampled, with `seed`."""
        return export_draws(
            self._ledger.snapshot.preprocessor, readout.all_draws(self._ledger.snapshot.state, seed)
        )

    @double_precision()
    def certify(
        self, retained: TableLike, *, record: bool = False, reference: str | None = None
    ) -> Certification:
        """Retrain, and compare. The posterior does not change.

        Args:
            retained: Exactly the rows that are in the model.
            record, reference: Add the KL to the log, as a receipt with this reference.

        Returns:
            The KL to retraining, or at the mode the error of the point, and the certificates.
        """
        if reference is not None and not record:
            raise InputError("a reference goes on a receipt, so it needs --record")
        with self._updating:
            ledger = self._ledger
            result = certification(ledger, require_retained(ledger, read_parts(retained))[1])
            if record:
                notes = ["certified_kl is an estimate, from moments"] * (
                    ledger.snapshot.state.draws is not None
                )
                self._commit(
                    Transaction(ledger, "certify", notes, {"certified_kl": result.kl}), reference
                )
            return result

    def verify(self, head: str | None = None) -> str:
        """Check the log against itself and the model, or raise `VerificationError`.

        Args:
            head: The hash on the latest receipt that you hold. It rules out a rewritten log.

        Returns:
            The log's latest hash.
        """
        with self._updating:
            return self._ledger.verify(head)

    def copy(self) -> "FittedModel":
        """An independent model."""
        with self._updating:
            return FittedModel(replace(self._ledger, index=RowIndex(self._ledger.index.digests)))

    def __deepcopy__(self, memo: object = None) -> "FittedModel":
        return self.copy()

    __copy__ = __deepcopy__

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write atomically, and never over a read-only or hard-linked file.

        Args:
            path: The model file.
            overwrite: Replace even a file that records requests which this model lacks, holds a
                later fit, or cannot be read as a model.
        """
        with self._updating:
            if (ledger := self._ledger).opened:
                ledger = ledger.recorded(ledger.index.checksum, UPGRADE)[0]
            write_ledger(Path(path), ledger, overwrite)
            self._ledger = ledger

    def _method(self, asked: Any, run: PathLike | None = None) -> Method:
        if hasattr(asked, "__array__") or isinstance(asked, list):
            raise InputError("give the arrays as one table, (x, y) or (x, y, id)")
        snapshot = self._ledger.snapshot
        return snapshot.method(asked, snapshot.network(run), self._ledger.weights)

    def _commit(self, change: Transaction, reference: object, dry_run: bool = False) -> Receipt:
        ledger, receipt = change.committed(reference, dry_run)
        self._ledger = self._ledger if dry_run else ledger
        return receipt


@double_precision()
def fit(
    table: TableLike,
    target: str | None = None,
    id: str | None = None,
    model: ModelLike = "logistic",
    prior_scale: float = 1.0,
    standardize: bool | None = None,
    *,
    features: Sequence[str] | None = None,
    offset: str | None = None,
    categorical: Sequence[str] = (),
    missing: str = "refuse",
    statistic: str = "auto",
    unlearner: PathLike | None = None,
    learner: str = "variational",
    draws: Any = None,
    seed: int | None = None,
    trials: str | None = None,
    noise: float | None = None,
    formula: str | None = None,
    weights: str | None = None,
    positive: Any = None,
    intercept_scale: float | None = None,
) -> FittedModel:
    """Fit a regression, a classifier, an autoregression or a NumPyro model.

    Args:
        table: A pandas or polars frame, a path, a dict of columns, or what `read_table` returns.
        target, id: The column to predict, and the one that says whose row it is. If `table` is a
            matrix, they are arrays, and later tables are (x, y) or (x, y, id).
        offset: A column that is added to the linear predictor, such as a log exposure.
        trials: A column of numbers of trials, for a logistic or probit model of counts.
        model: "logistic", "probit", "softmax", "ordinal", "linear", "student_t", "poisson",
            "negative_binomial", "gamma" or "ar1" and so on. Or your own: "file.py:name", a
            `Likelihood`, or what `from_numpyro` returns.
        prior_scale, standardize: The prior is Normal(0, `prior_scale`) on each parameter but the
            intercept. If `standardize`, that is for numbers that are centred and scaled. A column
            that holds only 0 and 1, such as a category's indicator, is left as it is. By default
            every learner but "mode" standardises.
        intercept_scale: The standard deviation of the intercept's prior. By default it is 10, or
            infinite for learner="mode", where the intercept is then not penalised.
        features: The columns to use. By default, all others.
        categorical: Columns that get one indicator for each level, as text columns do.
        missing: "refuse", "drop" (the row), "indicator" (a number's gap is filled with the mean and
            marked), "level" (for text alone) or "keep" (as NaN, for NumPyro).
        formula: In place of `target` and `features`, such as "y ~ age * plan + np.log(income)".
        weights: A column that says how many times each row counts.
        positive: The class whose probability a logistic or probit model gives.
        statistic: What to keep of the rows: "auto", "gaussian", "sketch" or "cubic".
        unlearner: A run folder, whose network is stored in place of the shipped one.
        learner, draws, seed: "variational" fits a full-covariance Gaussian, and "nuts" takes 4,000
            draws. `draws` is another number of them, or your own, from NumPyro or ArviZ. Without
            a `seed` they take a secret one, since anyone who knew it could recognise them.
            "mode" keeps the regularised point and its Hessian, for a wide "logistic", "softmax" or
            "ridge" model. It does not standardise.
        noise: For "mode": the standard deviation that `release` adds. Receipts then have a bound.

    Returns:
        The model, with the fit as its first receipt.
    """
    at_mode = learner == "mode"
    standardize = not at_mode if standardize is None else standardize
    if hasattr(target, "__len__") and not isinstance(target, str):
        table, target, id = (
            (table, target, id)[: 3 - (id is None)],
            "y",
            None if id is None else "id",
        )
    own = fitting.kind_of(at_mode).network(unlearner)
    if own and not own.self_contained:
        raise InputError("a model file holds no code, so give this network to each forget instead")
    if own and statistic == "auto" and own.unlearner.rung == "gaussian":
        statistic = "gaussian"
    resolved, sampling = fitting.resolved_model(model), Sampling.of(learner, draws, seed)
    columns = id, offset, features, categorical, missing
    target = fitting.target_of(target, resolved, formula)
    roles = Roles(target, *columns, (), trials, weights, positive, formula)
    parts = read_parts(table)
    prior = prior_scale, intercept_scale, standardize
    settings = Settings.of_new_fit(fitting.name_of(resolved), *prior, statistic, at_mode, noise)
    prepared = fitting.prepare(parts, roles, resolved, settings)
    key = secrets.token_bytes(32)
    snapshot, index = prepared.fitted_and_indexed(sampling, key)
    snapshot.method(DEFAULT, own, None)  # the network must suit the model
    if snapshot.preprocessor.schema.id is None:
        risk = "there is no ID column, so a repeated request could erase a duplicate row's twin"
        warn(f"{risk}; name one with --id")
    return FittedModel(Ledger(snapshot, index, key, own).recorded(index.checksum, "fit")[0])


@double_precision()
def load(path: PathLike, model: ModelLike | None = None) -> FittedModel:
    """Open a model file. It raises `VerificationError` if the log does not match the model.

    Args:
        path: A file from `save` or `avu fit`.
        model: A file holds no code, so to change or query a model of your own, name it again.

    Returns:
        The model, with its receipts.
    """
    ledger = read_ledger(Path(path))
    ledger.verify()
    if model is not None:
        prep = fitting.with_code(ledger.snapshot.preprocessor, fitting.resolved_model(model))
        ledger = replace(ledger, snapshot=replace(ledger.snapshot, preprocessor=prep))
    return FittedModel(ledger)


def outcome(model: FittedModel) -> str:
    """The target, with the class whose probability is modelled if there is just one."""
    prep = model._ledger.snapshot.preprocessor
    modelled = prep.schema.modelled_class(prep.model)
    return repr(prep.schema.target) + ("" if modelled is None else f" = {modelled!r}")
