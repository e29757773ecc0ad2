"""Learning and unlearning as pure functions on arrays and pytrees.

They work under `jax.jit`, `vmap`, `scan` and `grad`, and return the dtype that they are given. So
a computation that fails gives a status, and only a wrong argument raises. A state at its mode
differs, since its kernels are NumPy's: it is kept in float64, and cannot be traced. Everything else
in avu is built on these functions.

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
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import yaml

from avu.core.arrays import (
    Array,
    Design,
    PerRow,
    Scalar,
    Status,
    Vector,
    cast,
    status_of,
    widest_float,
)
from avu.core.batches import batches_of
from avu.core.compilation import array_namespace, double_precision, to_host, tracing
from avu.core.errors import InputError
from avu.core.gaussian import Gaussian, IndependentNormal, compiled_kl
from avu.core.rows import Rows
from avu.core.user_code import Static, instance_of
from avu.learners.learner import Fit, Learner
from avu.learners.mode import Mode
from avu.learners.variational import Laplace, Variational
from avu.migrations.run_folder import upgraded
from avu.models.catalogue import MODELS, Custom, Likelihood
from avu.models.expectations import expected_total_loss
from avu.models.family import Family
from avu.models.heads import HEADS
from avu.models.linear import Ridge
from avu.models.model import Model
from avu.models.network import BoundNetwork, Network
from avu.statistics.estimate import fit_error
from avu.statistics.network_state import NetworkState
from avu.statistics.state import MAX_CUBIC_PARAMETERS, State, Statistic, holds_mean
from avu.unlearners.amortized import Weights, load_weights
from avu.unlearners.flow.axes import has_skew
from avu.unlearners.flow.network import FlowNetwork, shipped_flow
from avu.unlearners.methods import DEFAULT, method_for
from avu.unlearners.scrubs.distillation import Distillation, Relearning
from avu.unlearners.unlearner import Info, Repair, Request, Unlearner

if TYPE_CHECKING:
    from numpyro.distributions import Distribution

__all__ = [
    "Gaussian",
    "Status",
    "distribution",
    "eubo",
    "kl",
    "learn",
    "load_flow",
    "load_summary",
    "load_unlearner",
    "model",
    "network",
    "repair",
    "summarize",
    "unlearn",
]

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
    def prior(self) -> IndependentNormal:
        """Normal(0, `prior_scale`) on each parameter."""
        return self.likelihood.prior(self.n_columns, self.prior_scale)


def model(
    likelihood: str | Likelihood,
    n_columns: int,
    prior_scale: float = 1.0,
    *,
    n_classes: int | None = None,
) -> BayesianModel:
    """Gives a likelihood with the prior Normal(0, `prior_scale`) on each parameter.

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
        found = Custom.of(own) if own else (MODELS | {Ridge.name: Ridge()}).get(str(likelihood))
    if found is None:
        raise InputError(
            f"unknown model {likelihood!r}; choose from {', '.join(MODELS)}, or an avu.Likelihood"
        )
    if not (isinstance(n_columns, numbers.Integral) and n_columns > 0):
        raise InputError(f"n_columns must be a whole number of at least 1, not {n_columns!r}")
    _require_scale(prior_scale)
    if found.target == "classes":
        if not (isinstance(n_classes, numbers.Integral) and n_classes > 1):
            raise InputError(
                f"the {found.name} model needs n_classes of at least 2, not {n_classes!r}"
            )
        found = found.with_classes(int(n_classes))
    elif n_classes is not None:
        raise InputError(f"n_classes is for the softmax and ordinal models, not for {found.name}")
    return BayesianModel(found, int(n_columns), float(prior_scale))


def network(
    module: Any, loss: Callable[[Any, Any], PerRow], prior_scale: float = 1.0, trainable: Any = None
) -> Network:
    """Gives a Flax network that you train yourself, for `summarize`, `unlearn` and `repair`.

    It may classify, with up to 1,000 classes, or predict numbers. Its inputs are one array of any
    shape, which is read as tokens if it holds integers and the module has an `nnx.Embed`. Its calls
    cannot be traced, and their `kl_estimate` is infinite, since no estimate could be trusted.

    Args:
        module: A Flax NNX module that is called on a batch. It is never changed. Dropout is off.
        loss: `loss(outputs, y)` gives one number for each row, as Optax's losses do.
        prior_scale: The steps add the penalty of Normal(0, `prior_scale`) on each weight.
        trainable: An NNX filter, which is `nnx.Param` by default. Whatever it leaves out is frozen,
            and is not unlearnt.

    Returns:
        An object to pass to the other functions.

    Raises:
        InputError: If a trainable layer keeps batch statistics, which no step would erase.
    """
    _require_scale(prior_scale)
    return Network(module, loss, float(prior_scale), ... if trainable is None else trainable)


def learn(
    model: BayesianModel | Model,
    x: Design | Any,
    y: PerRow | None = None,
    weights: PerRow | None = None,
    *,
    offset: PerRow | None = None,
    prior: Gaussian | IndependentNormal | None = None,
    learner: str | Learner = "variational",
    start: Gaussian | None = None,
    statistic: str | Statistic | None = None,
    summary: Callable[[Vector, Scalar], Array] | None = None,
    key: jax.Array | None = None,
    trials: PerRow | None = None,
) -> tuple[State, Fit]:
    """Fits a model, and computes the statistic T(D) from which rows can be unlearnt.

    The default learner finds the Gaussian argmin_q KL(q || p(W | D)). Its gradients come from the
    implicit function theorem, and not from unrolling the search.

    Args:
        model: From `model`.
        x: The design matrix as it is: no intercept is added, and nothing is standardised.
        y: The targets: 0 or 1, a class's number from 0, a count, or a real number.
        weights: How many times each row counts. 0 pads.
        offset: Added to each row's linear predictor.
        trials: For "logistic" and "probit": each row's number of trials, of which y succeeded.
        prior: A `Gaussian` to use in place of the model's.
        learner: "variational", or "laplace" for the mode and its curvature. "mode" finds the same
            point for a wide "logistic", "softmax", "poisson" or "ridge" model, and keeps the
            inverse Hessian, so that a request costs O(d^2) for each row. Its statistic is its own.
        start: A `Gaussian` to start the search from.
        statistic: What T(D) holds: "none", "curvature", "gaussian" or "cubic". By default it is
            "cubic" up to 128 parameters, and "gaussian" above.
        summary: A function of one row's x and y. T(D) also holds its sum over the rows.
        key: A random key, to draw the learned model W_l. A T(D) without a mean needs one.

    Returns:
        The state, with `mean`, `covariance` and `precision`; and information on the fit, with a
        `status` that is 0 if it converged, `n_passes`, and `kl_estimate` to the exact optimum.
    """
    learner = _learner(learner)
    likelihood, rows = _inputs(model, x, y, weights, offset, trials, learner.on_host)
    prior, start = _prior(model, prior), cast(start, _float(learner.on_host))
    statistic = _statistic(statistic, summary, prior.mean.size)
    if key is None and rows is not x and not holds_mean(statistic.rung):
        raise InputError(f"the {statistic.rung!r} statistic has no mean, so it needs a key")
    state, fit = learner.learn(likelihood, prior, rows, statistic, start)
    if key is not None:
        noise = jax.random.normal(key, prior.mean.shape)
        draw = (
            fit.posterior.draws(noise)
            if fit.posterior
            else state.mean + state.curvature.sample(noise)
        )
        state = replace(state, draw=draw)
    return to_host((state, fit)) if rows is x or learner.on_host else _returned((state, fit), x)


def summarize(
    model: BayesianModel | Network,
    params: Vector | Any,
    x: Design | Any,
    y: PerRow | None = None,
    weights: PerRow | None = None,
    *,
    offset: PerRow | None = None,
    prior: Gaussian | None = None,
    learner: str | Learner | None = None,
    statistic: str | None = None,
    summary: Callable[[Vector, Scalar], Array] | None = None,
    trials: PerRow | None = None,
) -> tuple[State, Fit]:
    """Computes the statistic T(D) for parameters that were fitted elsewhere.

    The derivatives are taken at the parameters, which need not be exactly at the optimum. The state
    carries the gradient g that remains there, and the first request's step answers that too. So
    a request aims at the mode of the retained rows, as `learn` with `learner="laplace"` finds it.
    The further the fit had stopped from its optimum, the larger that request's error and estimate.

    Args:
        model: From `model`, whose prior must be the penalty that the fit had, or from `network`.
        params: The fitted parameters, as one vector in the order of a state's `mean`. A network's
            are a state of its module, such as `nnx.state(module, nnx.Param)`.
        x, y, weights, offset, trials: The rows that they were fitted to, as for `learn`. For a
            network, here and in `unlearn` and `repair`, `x` alone may be an iterable of (x, y) or
            (x, y, weights) batches, which is read once.
        prior, statistic, summary: As for `learn`.
        learner: Whose form of state to make: "laplace" or "mode". By default it is "mode" for a
            "logistic", "softmax", "poisson" or "ridge" model of over 128 parameters, unless the
            call is traced or gives a prior or a statistic.

    Returns:
        The state, whose `params` are the given ones; and information as from `learn`. Its
        `kl_estimate` is g' S g / 2, which estimates how far the parameters are from the optimum.
    """
    if isinstance(model, Network):
        batches = _batches(x, y, weights, offset, prior, learner, statistic, summary, trials)
        state = NetworkState.of(*BoundNetwork.of(model, params), model.prior_scale, batches)
        return state, Fit(None, status_of(True, bool(jnp.isfinite(state.mean).all())), 1, np.inf)
    size = _prior(model, prior).mean.size
    if learner is None:
        plain = prior is None and statistic is None and summary is None and trials is None
        wide = size > MAX_CUBIC_PARAMETERS and model.likelihood.name in HEADS
        learner = Mode.name if wide and plain and not tracing() else Laplace.name
    learner = _learner(learner)
    likelihood, rows = _inputs(model, x, y, weights, offset, trials, learner.on_host)
    if getattr(params := _array(params, learner.on_host), "shape", None) != (size,):
        raise InputError(f"params must have the shape ({size},), not {np.shape(params)}")
    if not holds_mean((kept := _statistic(statistic, summary, size)).rung):
        raise InputError(f"the {kept.rung!r} statistic cannot hold the parameters")
    result = learner.summarize(likelihood, _prior(model, prior), params, rows, kept)
    return result if learner.on_host else _returned(result, x)


def unlearn(
    model: BayesianModel | Network | Model,
    state: State,
    x: Design | Rows | Request | Any,
    y: PerRow | None = None,
    weights: PerRow | None = None,
    unlearner: Any = "avu",
    *,
    offset: PerRow | None = None,
    prior: Gaussian | None = None,
    trials: PerRow | None = None,
) -> tuple[State, Info]:
    """Removes rows from a state without the rows that stay, by a mechanism P(W | W_l, T(D), D_e).

    Args:
        model: The one that the state was learned with.
        state: From `learn` or `summarize`, or from an earlier `unlearn` or `repair`.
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
    on_host = _is_on_host(state)
    if bound := _bound(model, state):
        if not isinstance(unlearner, Unlearner) and unlearner != DEFAULT:
            raise InputError(f"a network has the one method {DEFAULT}, and not {unlearner!r}")
        request = Request(_batches(x, y, weights, offset, prior, trials), state.prior)
        return (Distillation() if unlearner == DEFAULT else unlearner).unlearn(
            bound, state, request
        )
    if not isinstance(unlearner, Unlearner):
        method = method_for(state.curvature, unlearner, dtype=widest_float().name)
        if method.reads_retained:
            raise InputError(f"the method {method.name!r} needs the retained rows; see repair")
        unlearner = method.unlearner
    likelihood, rows = _inputs(model, x, y, weights, offset, trials, on_host)
    wide = _widened(state, on_host)
    request = Request(rows, wide.prior if prior is None else cast(prior, _float(on_host)))
    result = unlearner.unlearn(likelihood, wide, x if isinstance(x, Request) else request)
    return result if rows is x or on_host else _returned(result, state.prior.mean)


def repair(
    model: BayesianModel | Network | Model,
    state: State,
    x: Design | Any,
    y: PerRow | None = None,
    weights: PerRow | None = None,
    *,
    passes: int | None = None,
    offset: PerRow | None = None,
    trials: PerRow | None = None,
    method: Repair | None = None,
) -> tuple[State, Info]:
    """Moves a state towards the refit by reading the retained rows, which `unlearn` never does.

    The search starts from the state and uses its curvature, so it needs fewer passes than a fit.

    Args:
        model: The one that the state was learned with.
        state: Usually the result of `unlearn`.
        x, y, weights, offset, trials: Exactly the rows that stay, as for `learn`.
        passes: The most times that the search reads the rows, the first of which only measures
            where it starts. By default it goes on until it is within 1e-8 nats. A dense state then
            takes one more pass to renew T(D). A network takes three passes by default.
        method: A `Repair` of your own, in place of that search.

    Returns:
        The new state, and information as from `unlearn`. Running out of passes is no failure, and
        `kl_estimate` says how far the search got.
    """
    on_host = _is_on_host(state)
    if passes is not None and not (isinstance(passes, numbers.Integral) and passes > 0):
        raise InputError(f"passes must be a whole number of at least 1, not {passes!r}")
    if bound := _bound(model, state):
        batches = _batches(x, y, weights, offset, trials)
        return (method or Relearning(passes)).repair(bound, state, batches)
    method = method or replace(method_for(state.curvature, DEFAULT).polish, passes=passes)
    likelihood, rows = _inputs(model, x, y, weights, offset, trials, on_host)
    if on_host and rows is not x and not np.isclose(rows.n_rows, state.n_rows):
        state = replace(state, n_rows=rows.n_rows, accumulated=None)  # its Hessian is of other rows
    result = method.repair(likelihood, _widened(state, on_host), rows)
    return result if rows is x or on_host else _returned(result, state.prior.mean)


def distribution(
    model: BayesianModel | Model | None, state: State, family: str | FlowNetwork = "flow"
) -> "Distribution":
    """Gives a state's posterior as a NumPyro distribution over the parameters.

    By default that is a flow: the state's Gaussian, bent towards the exact posterior by an
    invertible map. The network's second stage makes the map from the state alone, whenever this is
    called. It is sampled by reparameterisation, and `log_prob` is exact at any point.

    Args:
        model: The one that the state was learned with. The same flow serves every likelihood.
        state: From `learn` or `summarize`, after any number of requests.
        family: "flow", "gaussian", or a flow of your own from `load_flow`.

    Returns:
        The distribution. It is the Gaussian, as a `MultivariateNormal`, if T(D) holds no third
        derivative or the model has over 128 parameters.
    """
    from avu.unlearners.flow.distribution import FlowDistribution, gaussian_of  # slow to import

    if not (isinstance(family, FlowNetwork) or str(family) in ("flow", "gaussian")):
        shown = family if isinstance(family, str) else type(family).__name__
        raise InputError(f"unknown family {shown!r}; choose flow, gaussian or one from load_flow")
    on_host = _is_on_host(state)
    if isinstance(state, NetworkState) or not holds_mean(state.rung):
        raise InputError(f"the {state.rung!r} statistic holds no posterior mean")
    if isinstance(model, BayesianModel) and model.prior.mean.size != state.mean.size:
        raise InputError(f"the state has {state.mean.size} parameters, so it is not of this model")
    wide, network = _widened(state, on_host), family if isinstance(family, FlowNetwork) else None
    if has_skew(state) and (network or family == "flow"):
        return FlowDistribution(cast((network or shipped_flow())(wide), state.mean.dtype))
    with _precision_of(state):
        q = gaussian_of(wide)
    return to_host(q) if on_host else _returned(q, state.mean)


def kl(state: State | Gaussian, other: State | Gaussian) -> Scalar:
    """Gives KL(state || other) between two Gaussian posteriors, in nats and in closed form.

    Args:
        state, other: States, or anything with a `mean` and a `precision`.

    Returns:
        The divergence. It is infinite if either is not a proper distribution.
    """
    with _precision_of(state):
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
    """Gives the evidence upper bound, EUBO = E_q log p(D_e | W) + KL(q || P(W | D)).

    Where the state is the exact posterior, this is log p(D_e | D_r) + KL(q || p(W | D_r)), so the
    refit minimises it. Where the state only approximates that, its minimum is biased.

    Args:
        model: From `model`.
        candidate: The unlearned distribution q: a state, or a `Gaussian`.
        state: The posterior P(W | D) before the request.
        x, y, weights, offset, trials: The erased rows, as for `unlearn`.

    Returns:
        Its value, in nats.

    References:
        Jose and Simeone (2021), A unified PAC-Bayesian framework for machine unlearning via
        information risk minimization, equation (10).
    """
    with _precision_of(candidate):
        q, (likelihood, rows) = _gaussian(candidate), _inputs(model, x, y, weights, offset, trials)
        value = compiled_kl(q, _gaussian(state)) - expected_total_loss(likelihood, q, rows)
        return cast(value, candidate.precision.dtype)


def load_unlearner(run: str | os.PathLike[str]) -> Weights:
    """Loads the network that `train.py` left in a run folder.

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


def load_flow(run: str | os.PathLike[str]) -> FlowNetwork:
    """Loads the second stage that `train.py` left in a run folder. It runs no code from there.

    Args:
        run: The folder, or its `flow.npz`.

    Returns:
        A pytree, to pass as the `family` of `distribution`, here or on a `FittedModel`.
    """
    with jax.core.eval_context():
        return FlowNetwork.load(Path(run))


def load_summary(model: Network, params: Any, path: str | os.PathLike[str]) -> State:
    """Brings back the state of a network, without its rows.

    Args:
        model: From `network`.
        params: The state's `params` when it was saved, from your own checkpoint.
        path: The file that the state's `save` wrote.

    Raises:
        InputError: If the file is damaged, or was saved with other parameters.
    """
    if not isinstance(model, Network):
        raise InputError("the model must come from avu.functional.network")
    return NetworkState.load(*BoundNetwork.of(model, params), model.prior_scale, Path(path))


def _gaussian(state: State | Gaussian) -> Gaussian:
    if hasattr(state, "log_prob"):
        raise InputError(
            "this closed form is for a state or a Gaussian; for a distribution q, average "
            "q.log_prob over its draws"
        )
    q = state.posterior if isinstance(state, State) else Gaussian(state.mean, state.precision)
    return cast(q, widest_float())


def _precision_of(state: State | Gaussian) -> AbstractContextManager[None]:
    """A state at its mode is in float64, whatever JAX is set to."""
    return double_precision() if isinstance(state, State) and _is_on_host(state) else nullcontext()


def _require_scale(prior_scale: Any) -> None:
    if not (isinstance(prior_scale, numbers.Real) and 0 < float(prior_scale) < np.inf):
        raise InputError(
            f"prior_scale must be a positive number, not {prior_scale!r}; "
            "to trace a prior, pass it to learn"
        )


def _bound(model: Any, state: State) -> BoundNetwork | None:
    """The network that a state holds, if the call is about one."""
    if isinstance(model, Network) != isinstance(state, NetworkState):
        raise InputError("the state was not made with this model")
    return state.network if isinstance(state, NetworkState) else None


def _batches(x: Any, y: Any, weights: Any, *others: Any) -> Any:
    if tracing():
        raise InputError(
            "a network's calls decide on the host what to do, so they cannot be traced"
        )
    if any(other is not None for other in others):
        raise InputError("a network's rows have only x, y and weights, and take no other options")
    return batches_of(x, y, weights)


def _learner(given: str | Learner) -> Learner:
    known = Variational(_AIM, acceptable=fit_error()), Laplace(_AIM, acceptable=fit_error()), Mode()
    by_name = {learner.name: learner for learner in known}
    if not (found := given if isinstance(given, Learner) else by_name.get(str(given))):
        raise InputError(f"unknown learner {given!r}; choose from {', '.join(by_name)}")
    return found


def _prior(model: BayesianModel | Model, given: Any) -> Any:
    return _checked(model).prior if given is None else given


def _statistic(given: str | Statistic | None, summary: Any, size: int) -> Statistic:
    usual = "cubic" if size <= MAX_CUBIC_PARAMETERS else "gaussian"
    return (
        given
        if isinstance(given, Statistic)
        else Statistic(given or usual, summary and Static.of(summary))
    )


def _is_on_host(state: State) -> bool:
    if not isinstance(state, State):
        raise InputError("the state must be the first result of learn or of unlearn")
    return state.curvature is not None and state.curvature.on_host


def _float(on_host: bool) -> Any:
    """What a call computes in."""
    return np.dtype(np.float64) if on_host else widest_float()


def _widened(state: State, on_host: bool) -> State:
    if state.curvature is not None and state.curvature.keeps_dtype:
        return state
    return state if state.prior.mean.dtype == _float(on_host) else cast(state, _float(on_host))


def _array(values: Any, on_host: bool) -> Any:
    if on_host and tracing():
        raise InputError("a state at its mode is computed in NumPy, so it cannot be traced")
    try:
        return array_namespace().asarray(values).astype(_float(on_host), copy=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"arrays must hold numbers, with classes from 0: {error}") from error


def _returned(result: Any, like: Any) -> Any:
    """Every leaf as a JAX array of a fixed type, so that a state can be the carry of a `scan`."""
    given = getattr(like, "dtype", widest_float())
    # Half precision cannot hold a precision matrix, so it counts as single.
    dtype = (
        np.float32 if jnp.issubdtype(given, jnp.floating) and given.itemsize < 8 else widest_float()
    )

    def of(leaf: Any) -> Any:
        leaf = array_namespace().asarray(leaf)
        return jax.device_put(leaf.astype(dtype if leaf.dtype.kind == "f" else leaf.dtype))

    return jax.tree.map(of, result)


def _checked(model: Any) -> BayesianModel:
    if isinstance(model, Network):
        raise InputError("a network serves summarize, unlearn and repair; train it yourself")
    if not isinstance(model, BayesianModel):
        raise InputError(
            "the model must come from avu.functional.model or network, "
            f"and not be a {type(model).__name__}"
        )
    return model


def _inputs(
    model: Any, x: Any, y: Any, weights: Any, offset: Any, trials: Any, on_host: bool = False
) -> tuple[Any, Any]:
    """A user passes arrays. The jobs pass a bare `Model`, with rows that they have checked."""
    if isinstance(model, Model):
        return model, x
    if np.ndim(x) != 2 or np.shape(x)[1] != _checked(model).n_columns:
        raise InputError(
            f"x must have the shape (rows, {_checked(model).n_columns}), not {np.shape(x)}"
        )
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
    rows = Rows(*(_array(part, on_host) for part in (x, *columns.values())))
    return likelihood, _screened(likelihood, rows)


def _screened(model: Family, rows: Rows) -> Rows:
    """Padding may hold anything. Any other row with an impossible target must fail the call."""
    xp = array_namespace()
    usable = xp.isfinite(rows.x).all(1) & xp.isfinite(rows.offset) & model.possible(rows.y)
    if rows.known is not None:
        usable &= (rows.y < rows.known + 0.5) & xp.isfinite(rows.known)
    weight = xp.where(usable | (rows.weight == 0), rows.weight, np.nan)
    return rows.each(lambda part: xp.where(usable, part.T, 0.0).T)._replace(weight=weight)
