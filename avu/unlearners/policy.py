"""For a Gaussian posterior: whether the network or a closed form serves a request, and its error.

It is written once, for the host and for traced code.
"""

import enum
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from avu.core import struct
from avu.core.arrays import Code, Flag, PerRow, cast
from avu.core.compilation import array_namespace, either, is_known, smaller, stop_gradient, to_host
from avu.core.errors import InputError
from avu.core.gaussian import kl_divergence
from avu.core.user_code import instance_of
from avu.models.family import Family
from avu.statistics.estimate import FIT_ERROR, Remainder
from avu.statistics.sketch import MAX_SKETCHED_PARAMETERS, Sketch
from avu.statistics.state import State, holds_mean, movement, rung_height
from avu.unlearners.amortized import ANY_MODEL, Amortized, Weights, shipped_weights
from avu.unlearners.erasure import CustomUnlearner, UpdateRule
from avu.unlearners.gaussian import (
    ClosedForm,
    Cubic,
    GaussianUnlearner,
    Influence,
    Newton,
    Unchanged,
    best_closed_form,
)
from avu.unlearners.masking import FEW_ROWS
from avu.unlearners.per_request import Importance, PerRequestEubo, ReverseKl
from avu.unlearners.remainder import guessed_kl, margins, network_error
from avu.unlearners.unlearner import Account, Info, Request, Unlearner

_KINDS = (Cubic, Newton, Influence, PerRequestEubo, ReverseKl, Importance, Unchanged)
_BASELINES: dict[str, GaussianUnlearner] = {kind.name: kind() for kind in _KINDS}
METHODS = ("avu", *_BASELINES, "retrain")
# In nats: an estimated error of the closed form that is not worth a network. The noise that masks a
# request of few rows multiplies its error, so such a request is allowed a tenth of this.
NEGLIGIBLE = 1e-7
# How much of that may build up. Past it, a step is negligible only beside the estimate so far.
_NEGLIGIBLE_TOTAL = 1e-5
# For m of n rows and d parameters, that estimate is about (m d^2 / n^2)^2 / 7. Above this ratio it
# is far from negligible, so the closed form is not tried first.
_WORTH_TRYING = 2e-3


class Fallback(enum.IntEnum):
    """Why a closed form served a request that was meant for a network."""

    NONE = 0
    NO_NETWORK = 1
    TOO_WIDE = 2
    FEW_ROWS = 3
    UNDERDETERMINED = 4
    TOO_MANY = 5
    NOT_ERASING = 6
    UNSURE = 7


_REASONS = {
    Fallback.NO_NETWORK: "no network has been trained for this learner and statistic",
    Fallback.TOO_WIDE: "the network was trained on at most {on.max_parameters} parameters",
    Fallback.FEW_ROWS: "the network was trained on at least {on.min_rows} rows",
    Fallback.UNDERDETERMINED: "the network was not trained on more parameters than rows",
    Fallback.TOO_MANY: (
        "the network was trained to erase at most {on.max_fraction:.0%} of the rows at once"
    ),
    Fallback.NOT_ERASING: "the network was trained only to erase rows",
    Fallback.UNSURE: "the network is unsure",
}


class Policy(Unlearner[Family]):
    """Runs a method, puts a closed form in its place where it must, and estimates the error.

    Attributes:
        name: The method that was asked for.
        unlearner: That method. It is None for "avu", whose network depends on the request.
        weights: A network that replaces the shipped one.
        dtype: What the networks compute in.
    """

    name: str = struct.field(pytree_node=False, default="avu")  # type: ignore[misc]
    unlearner: GaussianUnlearner | None = None
    weights: Weights | None = None
    dtype: str = struct.field(pytree_node=False, default="float32")

    @classmethod
    def of(cls, method: Any, weights: Weights | None = None, dtype: str = "float32") -> "Policy":
        """Makes it from a method's name, an update rule, a Flax module or a trained network."""
        if isinstance(method, str) and method in METHODS:
            return cls(method, _BASELINES.get(method), weights, dtype)
        if isinstance(method, Weights):
            return cls(weights=method, dtype=dtype)
        from flax import nnx  # slow to import

        if isinstance(method, nnx.Module):
            return cls(f"custom:{type(method).__name__}", Amortized.of(method), None, dtype)
        if rule := instance_of(UpdateRule, method):
            return cls((unlearner := CustomUnlearner.of(rule)).name, unlearner, None, dtype)
        raise InputError(
            f"unknown method {method!r}; choose from {', '.join(METHODS)}, "
            "or an avu.UpdateRule as file.py:Class"
        )

    @property
    def needs(self) -> str:
        return self.weights.unlearner.needs if self.weights else "gaussian"

    def moves_draws(self, rung: str) -> bool:
        return bool(self.weights and self.weights.unlearner.marginal)

    def check_weights(self, model: Family, state: State) -> None:
        """Raises `InputError` if the weights were trained for another model or statistic.

        A network for the `gaussian` statistic also serves a sketch, which is then dropped.
        """
        if self.weights is None or self.name not in ("avu", "importance"):
            return
        network, provenance = self.weights
        spared = isinstance(state.higher, Sketch) and network.rung == "gaussian"
        rung = network.rung if spared else state.rung
        alike = (provenance.learner, network.rung) == ("variational", rung)
        if not (alike and provenance.model in (model.lineage, ANY_MODEL)):
            raise InputError(
                f"the unlearner was trained with model={provenance.model}, "
                f"learner={provenance.learner} and statistic={network.rung}, "
                f"but this fit needs {model.lineage}, variational and {rung}"
            )

    def objection(self, model: Family, state: State, weight: PerRow) -> Code:
        """Gives the `Fallback` for a request whose rows have these weights."""
        if self.unlearner is None:
            return _objection(self._network(model, state), state, weight)
        if holds_mean(state.rung) and rung_height(self.unlearner.needs) > rung_height(state.rung):
            raise InputError(
                f"method {self.name!r} needs third derivatives, which this model lacks; "
                "fit with statistic='cubic'"
            )
        return Fallback.NONE

    def serving(
        self, model: Family, state: State, fallback: Code = Fallback.NONE
    ) -> GaussianUnlearner:
        """Gives the unlearner that serves a request with this `Fallback`."""
        if self.unlearner:
            return self.unlearner
        network = None if fallback else self._network(model, state)
        return network.unlearner if network else best_closed_form(state)

    def proposing(self, state: State) -> GaussianUnlearner:
        """Gives the unlearner for cross-validation.

        Its importance weights correct any error, so a shipped network is not worth its compilation.
        """
        return self.weights.unlearner if self.weights else best_closed_form(state)

    def notes(self, model: Family, state: State, fallback: Code) -> list[str]:
        """Says why the request was not served as it was asked for, if so."""
        notes = []
        if self.weights and not self.unlearner and not _suits(self.weights, state):
            notes.append("your own network needs third derivatives, which this model now lacks")
        if fallback:
            on = (network := self._network(model, state)) and network.provenance
            reason = _REASONS[Fallback(int(fallback))].format(on=on).replace("rows", model.unit)
            notes.append(f"fell back to {best_closed_form(state).name}: {reason}")
        return notes

    def account(self, model: Family, state: State, info: Info) -> Account:
        if info.negligible:
            return Account(best_closed_form(state).name)
        used = self.serving(model, state, info.fallback)
        return Account(used.name, self.notes(model, state, info.fallback))

    def unlearn(self, model: Family, state: State, request: Request) -> tuple[State, Info]:
        """Serves a request with no more work than its error calls for, and estimates that error.

        Two results have an estimate of their own: the closed form's, from the remainder of its
        series, and the shipped network's. The one with the smaller estimate is the reference, and
        any other method's estimate adds its distance from that. The network is left out where the
        closed form's error is negligible, or a closed form was asked for. The arguments and the
        result are those of `Unlearner.unlearn`.
        """
        if not holds_mean(state.rung):
            return self.serving(model, state).unlearn(model, state, request)
        if self.weights and not (isinstance(state.higher, Sketch) or self.unlearner):
            state = state.lowered(max(self.needs, "gaussian", key=rung_height))
        old, weight = stop_gradient(state), stop_gradient(request.rows.weight)
        run = _Runs(model, replace(state, accumulated=None), request)
        with np.errstate(all="ignore"):
            result, reference, error, expected, fallback, negligible = self._served(
                run, old, weight
            )
            new, remainder = result.state, stop_gradient(reference.remainder)
            gap = 0.0 if result is reference else run.divergence(result, reference)
            further = remainder.missing + gap**0.5
            error, remainder = error + further, remainder._replace(expected=expected + further)
            finite = result.finite & reference.finite & (error < np.inf)
            error = array_namespace().where(finite & result.converged, error, np.inf)[()]
            if accumulated := old.accumulated:
                accumulated = accumulated.after(error, remainder, movement(old, stop_gradient(new)))
            total = accumulated.kl if accumulated else np.inf
        figures = total, error**2, fallback, None, remainder
        info = Info(new.posterior, result.converged, finite, *figures, negligible=negligible)
        if run.distribution is not None:  # the estimates are not of that
            info = Info(*info[:3], fallback=fallback, distribution=run.distribution)
        return replace(new, accumulated=accumulated), info

    def _served(self, run: "_Runs", old: State, weight: PerRow) -> "_Served":
        """Chooses what serves a request and what it is measured against, and runs those."""
        model, closed_form, xp = run.model, best_closed_form(old), array_namespace()
        if isinstance(self.unlearner, ClosedForm):
            return _Served.by(run, self.unlearner, self.objection(model, old, weight), False)
        needless = _is_negligible(run, old, weight)
        by_default = not (self.unlearner or self.weights)
        if is_known(needless) and by_default:
            return _Served.by(run, closed_form, Fallback.NONE, True)
        fallback, chosen = self.objection(model, old, weight), self.serving(model, old)
        run.selected[id(chosen)] = fallback == 0

        # A wider model is far from the network's range, where it costs many times the closed form.
        wanted = old.mean.size <= MAX_SKETCHED_PARAMETERS and not is_known(needless)
        shipped = self._shipped(model, old) if wanted else None
        reference = first = run(shipped.unlearner if shipped else closed_form)
        remainder = stop_gradient(first.remainder)
        error, expected = remainder.size, remainder.expected
        if shipped:
            usual = margins()[f"{ANY_MODEL}-{old.rung}"]
            margin = margins().get(f"{model.name}-{old.rung}", usual)
            guess = guessed_kl(margin, stop_gradient(first.log_kl_guess))
            # It was trained on whole third derivatives, so its guess says little about a sketch.
            outside = fallback if chosen is shipped.unlearner else _objection(shipped, old, weight)
            own = network_error(guess, error, (outside == 0) & (not isinstance(old.higher, Sketch)))
            likely, own = own / 5, (own**2 + remainder.beyond_network**2) ** 0.5
            # Where both are within a fit's own error, there is nothing to choose between them.
            sure = first.finite & (own <= error + remainder.missing + FIT_ERROR**0.5) & ~needless
            reference = either(sure, lambda: first, lambda: run(closed_form))
            error, expected = xp.where(sure, own, error), xp.where(sure, likely, expected)
            if chosen is shipped.unlearner:
                fallback = fallback + (fallback == 0) * ~sure * int(Fallback.UNSURE)
        negligible = needless & by_default
        result = either((fallback != 0) | negligible, lambda: run(closed_form), lambda: run(chosen))
        return _Served(result, reference, error, expected, fallback * ~negligible, negligible)

    def _network(self, model: Family, state: State) -> Weights | None:
        if self.weights and _suits(self.weights, state):
            return cast(self.weights, self.dtype)
        return self._shipped(model, state)

    def _shipped(self, model: Family, state: State) -> Weights | None:
        if not state.smoothing:  # they were trained on derivatives averaged over the posterior
            return None
        return shipped_weights(model.name, state.rung, state.learned.size, self.dtype)


def _suits(weights: Weights, state: State) -> bool:
    return rung_height(weights.unlearner.needs) <= rung_height(state.rung)


def _is_negligible(run: "_Runs", state: State, weight: PerRow) -> Flag:
    """Says whether the closed form's error is too small for a network to be worth its time."""
    n_changed = array_namespace().abs(weight).sum()
    hopeful = (n_changed > 0) & (n_changed * state.mean.size**2 < _WORTH_TRYING * state.n_rows**2)
    if is_known(~hopeful):
        return hopeful
    found = run(best_closed_form(state))
    remainder, past = stop_gradient(found.remainder), state.accumulated
    so_far = past.kl if past else 0.0
    most = NEGLIGIBLE / (1 + 9 * (n_changed <= FEW_ROWS))
    allowed = (so_far <= _NEGLIGIBLE_TOTAL) * most + _NEGLIGIBLE_TOTAL * so_far
    error = (remainder.size + remainder.missing) ** 2
    return hopeful & found.finite & (error <= smaller(allowed, most))


def _objection(network: Weights | None, state: State, weight: PerRow) -> Code:
    """The first way in which a request is outside the trained range. A tenth over may pass."""
    if network is None:
        return Fallback.NO_NETWORK
    on, size, n_rows = network.provenance, state.learned.size, state.n_rows
    any_width = isinstance(state.higher, Sketch) and network.unlearner.rung == "cubic"
    outside = {
        Fallback.TOO_WIDE: size > on.max_parameters and not any_width,
        Fallback.FEW_ROWS: n_rows < 0.9 * on.min_rows,
        Fallback.UNDERDETERMINED: n_rows < size,
        Fallback.TOO_MANY: array_namespace().abs(weight).sum() > 1.1 * on.max_fraction * n_rows,
        Fallback.NOT_ERASING: (weight < 0).any() & (not on.adds_rows) | (weight == 0).all(),
    }
    first: Any = Fallback.NONE.value
    for reason, holds in reversed(outside.items()):
        first = either(holds, lambda reason=reason: reason.value, lambda first=first: first)  # type: ignore[misc]
    return first


class _Run(NamedTuple):
    state: State
    converged: Flag
    finite: Flag
    log_kl_guess: Any
    remainder: Any


class _Served(NamedTuple):
    """A request's result, and the reference with its upper estimate and its likely error."""

    result: _Run
    reference: _Run
    error: Any
    expected: Any
    fallback: Code
    negligible: Flag

    @classmethod
    def by(cls, run: "_Runs", method: ClosedForm, fallback: Code, negligible: bool) -> "_Served":
        """For a closed form, whose remainder already holds its distance from the best one."""
        result = run(method)
        remainder = stop_gradient(result.remainder)
        return cls(result, result, remainder.size, remainder.expected, fallback, negligible)


@dataclass
class _Runs:
    """Runs each method on one request, at most once. `selected` says if a result will be used.

    `distribution` is what a user's method returned, if that was not a Gaussian.
    """

    model: Family
    state: State
    request: Request
    selected: dict[int, Flag] = field(default_factory=dict)
    done: dict[int, _Run] = field(default_factory=dict)
    distribution: Any = None

    def __call__(self, method: GaussianUnlearner) -> _Run:
        if id(method) not in self.done:
            # A result that is passed over must not put its NaNs into the gradient.
            inputs = self.state, self.request
            selected = self.selected.get(id(method), True)
            given = either(selected, lambda: inputs, lambda: stop_gradient(inputs))
            new, info = method.unlearn(self.model, *given)
            if not isinstance(new.mean, np.ndarray):
                new, info = to_host((new, info))
            guess = 0.0 if info.log_kl_guess is None else info.log_kl_guess
            remainder = info.remainder or Remainder()
            if info.distribution is not None:
                self.distribution = info.distribution
            self.done[id(method)] = _Run(new, info.converged, info.finite, guess, remainder)
        return self.done[id(method)]

    @staticmethod
    def divergence(result: _Run, reference: _Run) -> Any:
        """Gives KL(result || reference), with no gradient."""
        return kl_divergence(*stop_gradient((result.state.posterior, reference.state.posterior)))
