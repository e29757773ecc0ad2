"""Learning and unlearning as pure functions on arrays and pytrees.

They work under `jax.jit`, `vmap`, `scan` and `grad`, and return the dtype that they are given. So
a failure is a status and not an exception. Everything else in avu is built on them.

>>> import numpy as np
>>> from avu import functional as F
>>> x = np.random.default_rng(0).normal(size=(200, 3))
>>> y = x[:, 0] + x[:, 1] ** 3 > 0
>>> model = F.model("logistic", n_columns=3)
>>> state, _ = F.learn(model, x, y)
>>> unlearned, info = F.unlearn(model, state, x[:10], y[:10])
>>> refit, _ = F.learn(model, x[10:], y[10:])
>>> bool(F.kl(unlearned, refit) < info.kl_estimate < F.kl(state, refit))
True
"""

import numbers
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import yaml

from avu.core.arrays import Array, Design, PerRow, Scalar, Status, Vector, cast, widest_float
from avu.core.compilation import (
    compiled,
    double_precision,
    fetched,
    numerics,
    stop_gradient,
    tracing,
)
from avu.core.errors import InputError
from avu.core.gaussian import Gaussian, compiled_kl
from avu.core.rows import Rows, Summable
from avu.core.user_code import Static, instance_of
from avu.learners.saddles import checked_fit
from avu.learners.streaming import Blocks
from avu.learners.variational import Fit, Laplace, Learner, Variational, fit_error
from avu.migrations.run_folder import upgraded
from avu.models.catalogue import MODELS, Custom, Likelihood
from avu.models.expectations import expected_total_loss
from avu.models.family import Family
from avu.statistics.estimate import AccumulatedError
from avu.statistics.state import MAX_CUBIC_PARAMETERS, State, Statistic, holds_mean
from avu.unlearners.amortized import Weights, load_weights
from avu.unlearners.expansion import Request
from avu.unlearners.policy import Policy
from avu.unlearners.unlearner import Info, Unlearner

__all__ = ["Gaussian", "Status", "eubo", "kl", "learn", "load_unlearner", "model", "unlearn"]

_LEARNERS = {kind.name: kind for kind in (Variational, Laplace)}
# Below what float64 can reach, so that a fit goes on until rounding stalls it. Only then is it
# smooth enough in the rows for finite differences.
_AIM = 1e-24


@dataclass(frozen=True)
class BayesianModel:
    """A likelihood with its prior. It is hashable, so it can be a static argument."""

    likelihood: Family
    n_columns: int
    prior_scale: float

    @property
    def prior(self) -> Gaussian:
        return self.likelihood.prior(self.n_columns, self.prior_scale).dense()


def model(
    likelihood: str | Likelihood,
    n_columns: int,
    prior_scale: float = 1.0,
    *,
    n_classes: int | None = None,
) -> BayesianModel:
    """A likelihood, with the prior Normal(0, `prior_scale`) on each parameter.

    Args:
        likelihood: A family's name, as for `avu.fit`, or an `avu.Likelihood`. The log of any shape
            or noise comes last among the parameters.
        n_columns: The width of the design matrix.
        prior_scale: The prior's standard deviation.
        n_classes: For "softmax", which has `n_columns` parameters for each class in turn, and for
            "ordinal", whose last parameters are the logs of the gaps between its cutpoints.

    Returns:
        A hashable object, to pass to the other functions.
    """
    with double_precision(), jax.core.eval_context():
        own = instance_of(Likelihood, likelihood)
        found = Custom.of(own) if own else MODELS.get(str(likelihood))
    if found is None:
        raise InputError(
            f"unknown model {likelihood!r}; choose from {', '.join(MODELS)}, or an avu.Likelihood"
        )
    if not (isinstance(n_columns, numbers.Integral) and n_columns > 0):
        raise InputError(f"n_columns must be a whole number of at least 1, not {n_columns!r}")
    if not (isinstance(prior_scale, numbers.Real) and 0 < float(prior_scale) < np.inf):
        raise InputError(
            f"prior_scale must be a positive number, not {prior_scale!r}; "
            "to trace a prior, pass it to learn"
        )
    if found.target == "classes":
        if not (isinstance(n_classes, numbers.Integral) and n_classes > 1):
            raise InputError(
                f"the {found.name} model needs n_classes of at least 2, not {n_classes!r}"
            )
        found = found.with_classes(int(n_classes))
    elif n_classes is not None:
        raise InputError(f"n_classes is for the softmax and ordinal models, not for {found.name}")
    return BayesianModel(found, int(n_columns), float(prior_scale))


def learn(
    model: BayesianModel | Family,
    x: Design | Summable,
    y: PerRow | None = None,
    weights: PerRow | None = None,
    *,
    offset: PerRow | None = None,
    prior: Gaussian | None = None,
    learner: str | Learner = "variational",
    start: Gaussian | None = None,
    statistic: str | Statistic | None = None,
    summary: Callable[[Vector, Scalar], Array] | None = None,
    key: jax.Array | None = None,
    trials: PerRow | None = None,
) -> tuple[State, Fit]:
    """Fit a Gaussian posterior, argmin_q KL(q || p(W | D)), and compute the statistic T(D).

    Gradients come from the implicit function theorem, and not from unrolling the search.

    Args:
        model: From `model`.
        x: The design matrix as it is: no intercept is added, and nothing is standardised.
        y: The targets: 0 or 1, a class's number from 0, a count, or a real number.
        weights: How many times each row counts. 0 pads.
        offset: Added to each row's linear predictor.
        trials: For "logistic" and "probit": each row's number of trials, of which y succeeded.
        prior: A `Gaussian` to use in place of the model's.
        learner: "variational", or "laplace" for the mode and its curvature.
        start: A `Gaussian` to start the search from.
        statistic: What T(D) holds: "none", "curvature", "gaussian" or "cubic". By default it is
            "cubic" up to 128 parameters, and "gaussian" above.
        summary: A function of one row's x and y. T(D) also holds its sum over the rows.
        key: A random key, to draw the learned model W_l. A T(D) without a mean needs one.

    Returns:
        The state, with `mean`, `covariance` and `precision`; and information on the fit, with a
        `status` that is 0 if it converged, `n_passes`, and `kl_estimate` to the exact optimum.
    """
    likelihood, rows = _inputs(model, x, y, weights, offset, trials)
    if prior is None:
        assert isinstance(model, BayesianModel), "a bare likelihood needs a prior"
        prior = model.prior
    prior, start = cast((prior, start), widest_float())
    if isinstance(learner, str):
        if learner not in _LEARNERS:
            raise InputError(f"unknown learner {learner!r}; choose from {', '.join(_LEARNERS)}")
        learner = _LEARNERS[learner](_AIM, acceptable=fit_error())
    if not isinstance(statistic, Statistic):
        usual = "cubic" if prior.mean.size <= MAX_CUBIC_PARAMETERS else "gaussian"
        statistic = Statistic(statistic or usual, summary and Static.of(summary))
        if key is None and not holds_mean(statistic.rung):
            raise InputError(f"the {statistic.rung!r} statistic has no mean, so it needs a key")

    if tracing():
        fit = checked_fit(learner, likelihood, *jax.lax.stop_gradient((prior, rows, start)))
        fit = fit._replace(posterior=learner.differentiable(likelihood, prior, rows, fit.posterior))
    else:
        fit = checked_fit(learner, likelihood, prior, rows, start)
    state = statistic.of(likelihood, learner.smoothing, prior, fit.posterior, rows)
    error = numerics().where(fit.status == Status.OK, abs(stop_gradient(fit.kl_estimate)), np.inf)
    draw = None if key is None else fit.posterior.draws(jax.random.normal(key, prior.mean.shape))
    result = replace(state, draw=draw, accumulated=AccumulatedError.of_fit(error)), fit
    return fetched(result) if rows is x else _returned(result, _dtype_of(x))


def unlearn(
    model: BayesianModel | Family,
    state: State,
    x: Design | Rows,
    y: PerRow | None = None,
    weights: PerRow | None = None,
    unlearner: Any = "avu",
    *,
    offset: PerRow | None = None,
    prior: Gaussian | None = None,
    trials: PerRow | None = None,
) -> tuple[State, Info]:
    """Remove rows from a state, without the rows that stay: P(W | W_l, T(D), D_e).

    Args:
        model: The one that the state was learned with.
        state: From `learn`, or from an earlier `unlearn`.
        x, y, offset, trials: The rows, as they were learned.
        weights: 1 erases a row, 0 pads, and -1 adds a new one. The default is 1 for each.
        unlearner: A method's name, an `avu.UpdateRule`, a Flax module that takes an `avu.Erasure`,
            or a trained network from `load_unlearner`. Outside the range that a network was
            trained on, such as for most of the rows, the best closed form serves instead.
        prior: The prior that a refit would use, if it is not the state's.

    Returns:
        The new state, with the old one's structure unless a trained network reads less of T(D);
        and information on the request. Its `status` is 0 if the state can be used. Its `fallback`
        is not 0 if a closed form stood in. Its `kl_estimate` is an upper estimate, not a bound, of
        the KL to a refit, for all requests since `learn`. The estimate carries no gradient.
    """
    if not isinstance(state, State):
        raise InputError("the state must be the first result of learn or of unlearn")
    if not isinstance(unlearner, Unlearner | Policy):
        unlearner = replace(Policy.of(unlearner), dtype=widest_float().name)
    likelihood, rows = _inputs(model, x, y, weights, offset, trials)
    dtype = _dtype_of(state.prior.mean)
    request = Request(rows, state.prior if prior is None else cast(prior, widest_float()))
    state = state if dtype == widest_float() else cast(state, widest_float())
    result = unlearner.unlearn(likelihood, state, request)
    return result if rows is x else _returned(result, dtype)


def kl(state: State | Gaussian, other: State | Gaussian) -> Scalar:
    """KL(state || other) between two Gaussian posteriors, in nats and in closed form.

    Args:
        state, other: States, or anything with a `mean` and a `precision`.

    Returns:
        The divergence. It is infinite if either is not a proper distribution.
    """
    return cast(compiled_kl(_gaussian(state), _gaussian(other)), state.precision.dtype)


def eubo(
    model: BayesianModel,
    candidate: State | Gaussian,
    state: State | Gaussian,
    x: Design,
    y: PerRow,
    weights: PerRow | None = None,
    *,
    offset: PerRow | None = None,
    trials: PerRow | None = None,
) -> Scalar:
    """The EUBO, E_q log p(D_e | W) + KL(q || P(W | D)): Jose and Simeone (2021), equation (10).

    Where the state is the exact posterior, this is log p(D_e | D_r) + KL(q || p(W | D_r)), so the
    refit minimises it. Where the state only approximates that, its minimum is biased.

    Args:
        model: From `model`.
        candidate: The unlearned distribution q: a state, or a `Gaussian`.
        state: The posterior P(W | D) before the request.
        x, y, weights, offset, trials: The erased rows, as for `unlearn`.

    Returns:
        Its value, in nats.
    """
    q, (likelihood, rows) = _gaussian(candidate), _inputs(model, x, y, weights, offset, trials)
    value = compiled_kl(q, _gaussian(state)) - expected_total_loss(likelihood, q, rows)
    return cast(value, candidate.precision.dtype)


def load_unlearner(run: str | os.PathLike[str]) -> Weights:
    """The network that `train.py` left in a run folder.

    Args:
        run: The folder. Its config may name code, which is then run, so it must be one you trust.

    Returns:
        A pytree, to pass as `unlearner` here, or as the method of `FittedModel.forget`.
    """
    try:
        node = upgraded(yaml.safe_load((Path(run) / "config.yaml").read_bytes()))["network"]
    except (OSError, yaml.YAMLError, KeyError, TypeError) as error:
        raise InputError(f"{run} is not a run folder with a readable config.yaml") from error
    with jax.core.eval_context():
        return load_weights(Path(run), node)


def _gaussian(state: State | Gaussian) -> Gaussian:
    q = state.posterior if isinstance(state, State) else Gaussian(state.mean, state.precision)
    return cast(q, widest_float())


def _dtype_of(x: Any) -> Any:
    """Half precision cannot hold a precision matrix, so it counts as single."""
    given = getattr(x, "dtype", widest_float())
    narrow = jnp.issubdtype(given, jnp.floating) and given.itemsize < 8
    return np.dtype(np.float32) if narrow else widest_float()


def _returned(result: Any, dtype: Any) -> Any:
    """Every leaf as a JAX array of a fixed type, so that a state can be the carry of a `scan`."""

    def of(leaf: Any) -> Any:
        leaf = numerics().asarray(leaf)
        return jax.device_put(leaf.astype(dtype if leaf.dtype.kind == "f" else leaf.dtype))

    return jax.tree.map(of, result)


def _inputs(
    model: BayesianModel | Family, x: Any, y: Any, weights: Any, offset: Any, trials: Any
) -> tuple[Family, Any]:
    """The jobs pass rows that they have checked, or blocks of them. A user passes arrays."""
    if isinstance(model, Family) and isinstance(x, Rows | Blocks):
        return model, x
    if not isinstance(model, BayesianModel):
        raise InputError(f"the model must come from avu.functional.model, not be {model!r}")
    if np.ndim(x) != 2 or np.shape(x)[1] != model.n_columns:
        raise InputError(f"x must have the shape (rows, {model.n_columns}), not {np.shape(x)}")
    n, likelihood = len(x), model.likelihood
    columns = {
        "y": y,
        "offset": np.zeros(n) if offset is None else offset,
        "weights": np.ones(n) if weights is None else weights,
    }
    if trials is not None:
        likelihood, columns["trials"] = likelihood.with_trials(), trials
    for name, column in columns.items():
        if np.shape(column) != (n,):
            raise InputError(f"{name} must have the shape ({n},), not {np.shape(column)}")
    parts = (numerics().asarray(part).astype(widest_float()) for part in (x, *columns.values()))
    return likelihood, _screened(likelihood, Rows(*parts))


@compiled(0)
def _screened(model: Family, rows: Rows) -> Rows:
    """Padding may hold anything. Any other row with an impossible target must fail the call."""
    usable = jnp.isfinite(rows.x).all(1) & jnp.isfinite(rows.offset) & model.possible(rows.y)
    if rows.known is not None:
        usable &= (rows.y < rows.known + 0.5) & jnp.isfinite(rows.known)
    weight = jnp.where(usable | (rows.weight == 0), rows.weight, jnp.nan)
    return rows.each(lambda part: jnp.where(usable, part.T, 0.0).T)._replace(weight=weight)
