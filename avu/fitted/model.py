"""The public face of a stored model: `fit`, `load` and `FittedModel`."""

import numbers
import os
import secrets
import threading
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from avu.errors import AvuWarning, InputError
from avu.fitted import readout
from avu.fitted.draws import export_draws
from avu.fitted.fitting import (
    ModelLike,
    Sampling,
    fit_state,
    prepare,
    resolved_model,
    target_of,
    with_code,
)
from avu.fitted.ledger import Ledger, Receipt, verify_log
from avu.fitted.model_file import read_ledger, write_ledger
from avu.fitted.readout import Certification, Posterior, Preview, preview_rows
from avu.fitted.requests import Served, recognise_request, refit, retained_rows, serve
from avu.fitted.row_index import RowIndex
from avu.runtime.compilation import double_precision
from avu.tables.inference import Roles
from avu.tables.reading import read_parts, read_table
from avu.unlearners.amortized import Weights, load_weights
from avu.unlearners.erasure import UpdateRule
from avu.unlearners.policy import Policy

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
        frame = self._ledger.state.frame
        return (
            f"<avu {frame.model.name} model of {outcome(self)}: {self.n_rows} rows, "
            f"{frame.prior.mean.size} parameters>"
        )

    @property
    def classes(self) -> list[str] | None:
        """The target's classes in the model's order, if it has any. Logistic models the last."""
        classes = self._ledger.state.frame.schema.classes
        return list(classes) if classes else None

    @property
    def n_rows(self) -> int:
        return self._ledger.state.frame.sums.n_rows

    @property
    def posterior(self) -> Posterior:
        return readout.raw_posterior(self._ledger.state)

    @property
    def statistic(self) -> str:
        """What is stored of the rows: "cubic", "sketch" or "gaussian"."""
        return self._ledger.state.statistic.kind

    @property
    def kl_estimate(self) -> float:
        """An upper estimate, not a bound, of the KL to retraining since the last full fit."""
        return self._ledger.state.kl_estimate

    @property
    def receipts(self) -> tuple[Receipt, ...]:
        return self._ledger.log

    @double_precision()
    def forget(
        self,
        rows: TableLike,
        method: str | UpdateRule | Weights = "avu",
        tolerance: float | None = None,
        retained: TableLike | None = None,
        *,
        unlearner: PathLike | None = None,
        dry_run: bool = False,
        neighbours: TableLike | None = None,
    ) -> Receipt:
        """Erase `rows`, in place. They must be as they were fitted, ID and target included.

        If the estimate would pass `tolerance`, refit on `retained`, or raise `ToleranceError`
        without it. `unlearner` is a run folder whose network replaces the shipped one.
        An autoregression also reads the rows around the erased ones, from `neighbours`.
        """
        policy = self._policy(method, own_weights(unlearner))
        if tolerance is not None and not (isinstance(tolerance, numbers.Real) and tolerance >= 0):
            raise InputError(
                f"tolerance must be a number of nats, at least zero, not {tolerance!r}"
            )
        table = read_table(rows)
        rest = None if retained is None else read_parts(retained)
        near = None if neighbours is None else read_table(neighbours)
        with self._updating:
            served = serve(self._ledger, table, policy, tolerance, rest, near)
            return self._commit(served, dry_run)

    @double_precision()
    def preview(self, rows: TableLike, method: str | UpdateRule | Weights = "avu") -> Preview:
        """The posterior without each of `rows` in turn, under the same prior. Nothing changes."""
        with self._updating:
            ledger, raw = self._ledger, recognise_request(self._ledger, read_table(rows)).rows
        return preview_rows(ledger.state, raw, self._policy(method))

    @double_precision()
    def refit(self, retained: TableLike) -> Receipt:
        """Fit again to the rows that are in the model, which resets the estimate."""
        with self._updating:
            return self._commit(refit(self._ledger, read_parts(retained), None, []))

    @double_precision()
    def predict(self, rows: TableLike, level: float = 0.95) -> "pd.DataFrame":
        """Probabilities or means, with central credible intervals, one line for each row."""
        from avu.fitted.readout import predictions  # slow to import

        return predictions(self._ledger.state, read_table(rows), level)

    def sample(self, seed: int | None = None) -> NDArray[np.float64]:
        """One draw of the parameters: what a KL certificate protects, while `seed` is secret."""
        return readout.one_draw(self._ledger.state, np.random.default_rng(seed))

    @double_precision()
    def to_arviz(self, seed: int | None = None) -> "xr.DataTree":
        """The stored draws as ArviZ data. A Gaussian posterior is sampled, with `seed`."""
        return export_draws(self._ledger.state.frame, readout.all_draws(self._ledger.state, seed))

    @double_precision()
    def certify(self, retained: TableLike) -> Certification:
        """Retrain on exactly the rows that are in the model, and compare."""
        from avu.fitted.certifying import certification  # slow to import

        with self._updating:
            ledger, rows = self._ledger, retained_rows(self._ledger, read_table(retained))
        return certification(ledger, rows)

    def verify(self, head: str | None = None) -> str:
        """Check the log against itself, the model and `head`, and return its latest hash."""
        with self._updating:
            verify_log(self.receipts, self._ledger.model_hash(self._ledger.index.checksum), head)
            return self.receipts[-1].hash

    def copy(self) -> "FittedModel":
        with self._updating:
            return FittedModel(replace(self._ledger, index=RowIndex(self._ledger.index.digests)))

    def __deepcopy__(self, memo: object = None) -> "FittedModel":
        return self.copy()

    __copy__ = __deepcopy__

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write atomically, and never over a read-only or hard-linked file.

        It takes `overwrite` to replace a file that records requests which this model lacks, holds
        a later fit, or cannot be read as a model.
        """
        with self._updating:
            write_ledger(Path(path), self._ledger, overwrite)

    def _policy(self, method: Any, given: Weights | None = None) -> Policy:
        """Weights that come with a request must suit the model. Its own did at the fit."""
        policy, state = Policy.of(method, given), self._ledger.state
        policy.check_weights(state.frame.model, state.statistic)
        return policy if policy.weights else replace(policy, weights=self._ledger.weights)

    def _commit(self, served: Served, dry_run: bool = False) -> Receipt:
        receipt = served.ledger.log[-1]
        for note in receipt.notes:  # first, since a warning can be made to raise
            warnings.warn(note, AvuWarning, stacklevel=4)
        if not dry_run:
            served.ledger.index.remove(served.to_remove)
            self._ledger = served.ledger
        return replace(receipt, diagnostics=dict(served.diagnostics))


def outcome(model: FittedModel) -> str:
    """The target, with the class whose probability is modelled if there is just one."""
    frame = model._ledger.state.frame
    modelled = frame.schema.modelled_class(frame.model)
    return repr(frame.schema.target) + ("" if modelled is None else f" = {modelled!r}")


@double_precision()
def fit(
    table: TableLike,
    target: str | None = None,
    id: str | None = None,
    model: ModelLike = "logistic",
    prior_scale: float = 1.0,
    standardize: bool = True,
    *,
    features: Sequence[str] | None = None,
    offset: str | None = None,
    categorical: Sequence[str] = (),
    missing: str = "refuse",
    statistic: str = "auto",
    unlearner: PathLike | None = None,
    learner: str = "variational",
    draws: Any = None,
    seed: int = 0,
) -> FittedModel:
    """Fit a logistic, softmax, linear, Poisson, autoregressive or NumPyro model.

    The posterior is a full-covariance Gaussian. With `learner="nuts"` it is 4,000 draws, or as
    many as `draws` says. `draws` may also be ones that you have, from NumPyro or ArviZ.

    Every column but the target, ID and offset is a feature, unless `features` says otherwise.
    Text columns, and those in `categorical`, get one indicator for each level. `missing` is
    "refuse", "drop" (the row) or "level" (for text columns). The prior is Normal(0,
    `prior_scale`) on each parameter, of the standardised columns if `standardize`.
    """
    own = own_weights(unlearner)
    if own and statistic == "auto" and own.unlearner.rung == "gaussian":
        statistic = "gaussian"
    resolved, sampling = resolved_model(model), Sampling.of(learner, draws, seed)
    roles = Roles(target_of(target, resolved), id, offset, features, categorical, missing)
    prepared = prepare(read_parts(table), roles, resolved, prior_scale, standardize, statistic)
    key = secrets.token_bytes(32)
    index = prepared.indexed(key)
    state = fit_state(prepared.frame, prepared.raw, sampling)
    Policy(weights=own).check_weights(state.frame.model, state.statistic)
    if state.frame.schema.id is None:
        message = (
            "there is no ID column, so a repeated request could erase a duplicate row's twin; "
            "name one with --id"
        )
        warnings.warn(message, AvuWarning, stacklevel=3)
    return FittedModel(Ledger(state, index, key, own).recorded("fit", 0, [], index.checksum))


@double_precision()
def load(path: PathLike, model: ModelLike | None = None) -> FittedModel:
    """Open a model file. It raises `VerificationError` if the log does not match the model.

    A file holds no code, so to change or query a model of your own, name it again as `model`.
    """
    ledger = read_ledger(Path(path))
    FittedModel(ledger).verify()
    if model is not None:
        frame = with_code(ledger.state.frame, resolved_model(model))
        ledger = replace(ledger, state=replace(ledger.state, frame=frame))
    return FittedModel(ledger)


def own_weights(path: PathLike | None) -> Weights | None:
    if path is None:
        return None
    weights = load_weights(Path(path))
    if not weights.provenance.simulated:
        message = (
            "this unlearner was trained on a real table; no request erases rows from its weights"
        )
        warnings.warn(message, AvuWarning, stacklevel=4)
    return weights
