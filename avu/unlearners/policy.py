"""The one policy: which method serves a request, what replaces it, and what to advise."""

import functools
import json
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.linalg.lapack import dposv, dsygv

from avu.core.arrays import Array, Status, require_ok
from avu.core.gaussian import Gaussian, compiled_kl, kl_divergence
from avu.errors import InputError
from avu.models.model import Model
from avu.runtime.compilation import compiled
from avu.runtime.user_code import instance_of
from avu.unlearners.amortized import FOLDER, Weights, shipped_weights
from avu.unlearners.expansion import Request
from avu.unlearners.per_request import Importance, PerRequestEubo, ReverseKl
from avu.unlearners.sketch import MAX_SKETCHED_PARAMETERS, Sketch
from avu.unlearners.state import State, rung_height
from avu.unlearners.unlearner import (
    Cubic,
    CustomUnlearner,
    Influence,
    Newton,
    Unchanged,
    Unlearned,
    Unlearner,
    UpdateRule,
)

# An upper estimate of the KL that has built up since the last full fit, without the retained rows.
#
# It is calibrated on simulated tasks. It is an estimate, not a bound.

# A fit is only this close to its own optimum.
FIT_ERROR = 1e-10
CALIBRATION = FOLDER / "calibration.json"


class Calibration(NamedTuple):
    """`margin` scales the network's guess at its error. `coherence` is for chains of requests."""

    margin: float
    coherence: float

    def step_estimate(self, log_guess: float) -> float:
        """Errors have a heavier tail once they are large, where the series stops converging."""
        guess = math.exp(min(log_guess, 50.0))
        return self.margin * guess * (1 + math.sqrt(guess / 0.03))


@functools.cache
def shipped_calibration(model: str, rung: str) -> Calibration:
    """For a model without weights, only the rule for chains is read."""
    known = json.loads(CALIBRATION.read_text(encoding="utf-8"))
    return Calibration(**known.get(f"{model}-{rung}", known[f"logistic-{rung}"]))


class Drift(NamedTuple):
    """Small KLs are squared distances, so the steps' errors e_k = sqrt(KL_k) at worst add up.

    An error also grows with the square of its step. So if all steps pointed one way, the whole
    would be (sum sqrt(e_k))^2. The estimate lies a calibrated part of the way between the two.
    """

    sum_of_errors: float = 0.0
    sum_of_roots: float = 0.0

    def after(self, step_kl: float, old: State, new: State) -> "Drift":
        error, growth = math.sqrt(step_kl), _growth(old, new)
        return Drift(
            growth * self.sum_of_errors + error,
            math.sqrt(growth) * self.sum_of_roots + math.sqrt(error),
        )

    def kl(self, coherence: float) -> float:
        aligned = self.sum_of_roots**2 - self.sum_of_errors
        return FIT_ERROR + (self.sum_of_errors + coherence * aligned) ** 2


def _growth(old: State, new: State) -> float:
    """An old error counts for more once there is less precision to hold it down.

    One large request shows that in its worst direction. A stream of small ones shows it in the
    log determinant, which then keeps falling faster than the loss of rows explains.
    """
    before, after = np.asarray(old.precision), np.asarray(new.precision)
    # The checks in SciPy's usual wrappers would take longer than the work.
    losses, _, failed = dsygv(before, after, jobz="N", lwork=66 * len(after))
    if failed:
        require_ok(Status.NOT_FINITE, "the update")
    thinning = float(old.n_rows / new.n_rows)
    from_data = len(after) - dposv(after, np.asarray(new.prior.precision))[1].trace()
    drain = np.log(losses.clip(1e-300)).sum() - from_data * math.log(thinning)
    worst = max(1.0, losses[-1])
    return float(thinning * (1 + (worst - 1) ** 2 / worst) * math.exp(np.clip(drain, -0.05, 1.0)))


_KINDS = (Cubic, Newton, Influence, PerRequestEubo, ReverseKl, Importance, Unchanged)
_BASELINES: dict[str, Unlearner] = {kind.name: kind() for kind in _KINDS}
METHODS = ("avu", *_BASELINES, "retrain")
_FEW_ROWS, _NEGLIGIBLE = 50, 0.01


class Method(NamedTuple):
    """`unlearner` is None for `avu`, whose network depends on the request, and for `retrain`."""

    name: str
    unlearner: Unlearner | None = None

    @classmethod
    def of(cls, given: Any) -> "Method":
        if isinstance(given, str) and given in METHODS:
            return cls(given, _BASELINES.get(given))
        if rule := instance_of(UpdateRule, given):
            unlearner = CustomUnlearner.of(rule)
            return cls(unlearner.name, unlearner)
        raise InputError(
            f"unknown method {given!r}; choose from {', '.join(METHODS)}, "
            "or an avu.UpdateRule as file.py:Class"
        )


class Step(NamedTuple):
    """`kl` is the estimate for this request alone. It is infinite if the request failed."""

    method: str
    statistic: State
    kl: float
    notes: list[str]


def check_weights(weights: Weights, model: Model, statistic: State) -> None:
    """A network for the `gaussian` statistic also serves a sketch, which is then dropped."""
    rung = weights.unlearner.rung if _spares_sketch(weights, statistic) else statistic.rung
    trained = weights.provenance.model, weights.provenance.learner, weights.unlearner.rung
    if trained != (model.lineage, "variational", rung):
        raise InputError(
            "the unlearner was trained with model={}, learner={} and statistic={}".format(*trained)
            + f", but this fit needs {model.lineage}, variational and {rung}"
        )


def _spares_sketch(weights: Weights, statistic: State) -> bool:
    return isinstance(statistic.higher, Sketch) and weights.unlearner.rung == "gaussian"


def chosen_unlearner(
    method: Method, own: Weights | None, model: Model, statistic: State, n_erased: int
) -> tuple[Unlearner, list[str]]:
    """The unlearner that serves a request, and why, if that is not the one asked for."""
    rung = statistic.rung
    if method.unlearner:
        if rung_height(method.unlearner.needs) > rung_height(rung):
            raise InputError(
                f"method {method.name!r} needs third derivatives, which this model lacks; "
                "fit with statistic='cubic'"
            )
        return method.unlearner, []
    weights, closed_form = own or shipped_weights(model.name, rung), _closed_forms(statistic)[0]
    reason: str | None = f"no network has been trained for this {model.name} model"
    if weights is not None:
        sketched = isinstance(statistic.higher, Sketch) and not _spares_sketch(weights, statistic)
        sizes = statistic.mean.size, int(statistic.n_rows), n_erased
        if not (reason := weights.provenance.objection(*sizes, any_width=sketched)):
            return weights.unlearner, []
    return closed_form, [f"fell back to {closed_form.name}: {reason}"]


def take_step(
    method: Method, own: Weights | None, model: Model, statistic: State, request: Request
) -> Step:
    """The shipped network is the yardstick: it alone has a calibrated estimate of its error.

    Another method's estimate adds its distance from the network's result. Outside the trained
    range, for a sketch, and for a model without shipped weights, nothing is calibrated. There the
    whole of the series' last term counts as error too, scaled up for what a sketch leaves out.
    """
    sizes = statistic.mean.size, int(statistic.n_rows), int(request.rows.weight.sum())
    unlearner, notes = chosen_unlearner(method, own, model, statistic, sizes[2])
    shipped = shipped_weights(model.name, statistic.rung)
    if sizes[0] > MAX_SKETCHED_PARAMETERS:
        shipped = None  # far from its range, and many times the closed form's cost
    closed_form, coarser = _closed_forms(statistic)
    if sizes[1] < max(sizes[0], shipped.provenance.min_rows if shipped else _FEW_ROWS):
        coarser = Unchanged()  # with so few rows, later terms of the series need not be smaller
    results: dict[int, Unlearned] = {}

    def run(one: Unlearner) -> Unlearned:
        if id(one) not in results:
            result = one.unlearn(model, statistic.mean, statistic, request)
            results[id(one)] = jax.tree.map(np.asarray, result)
        return results[id(one)]

    def last_term(finer: Unlearned) -> float:
        return float(
            _kl_to(model, coarser, statistic.lowered("gaussian"), request, finer.posterior)
        )

    yardstick, guess, last = run(shipped.unlearner if shipped else closed_form), 0.0, 0.0
    if shipped:
        calibration = shipped_calibration(model.name, statistic.rung)
        guess = calibration.step_estimate(float(yardstick.log_kl_estimate))
    if isinstance(statistic.higher, Sketch):
        last = last_term(yardstick)
        # So far past its trained width, a network that doubts its whole correction is not used.
        if shipped and not guess <= max(last, _NEGLIGIBLE):
            yardstick, guess, last = run(closed_form), 0.0, last_term(run(closed_form))
            if unlearner is shipped.unlearner:
                unlearner, notes = closed_form, ["fell back to cubic: the network is unsure"]
        last /= statistic.higher.coverage
    elif not shipped or shipped.provenance.objection(*sizes):
        last = last_term(run(closed_form))
    result, kl = run(unlearner), math.inf
    if int(yardstick.status) == int(result.status) == Status.OK:
        gap = 0.0 if result is yardstick else compiled_kl(result.posterior, yardstick.posterior)
        kl = sum(map(math.sqrt, (guess, gap, last))) ** 2
    return Step(unlearner.name, result.statistic, kl if kl >= 0 else math.inf, notes)


def _closed_forms(statistic: State) -> tuple[Unlearner, Unlearner]:
    """The best one that the statistic allows, and the one before it."""
    names = ("cubic", "newton") if statistic.rung == "cubic" else ("newton", "none")
    return _BASELINES[names[0]], _BASELINES[names[1]]


@compiled(0)
def _kl_to(
    model: Model, unlearner: Unlearner, statistic: State, request: Request, q: Gaussian
) -> Array:
    return kl_divergence(q, unlearner.update(model, statistic.mean, statistic, request).posterior)
