"""Choosing the unlearner for a request, and estimating how far its result is from retraining."""

import functools
import math
from typing import NamedTuple

from avu.certificates.rerun import compiled_kl
from avu.errors import InputError
from avu.models.base import Model
from avu.shipped import shipped_calibration, shipped_weights
from avu.statistics.expansion import Request
from avu.statistics.statistic import Statistic, rung_height
from avu.unlearners.base import Unlearned, Unlearner
from avu.unlearners.cubic import Cubic
from avu.unlearners.eubo import PerRequestEubo
from avu.unlearners.importance import Importance
from avu.unlearners.influence import Influence
from avu.unlearners.newton import Newton
from avu.unlearners.none import Unchanged
from avu.unlearners.reverse_kl import ReverseKl
from avu.unlearners.weights import Weights
from avu.values.status import Status

_BASELINES = {
    method.name: method
    for method in (
        Cubic(),
        Newton(),
        Influence(),
        PerRequestEubo(),
        ReverseKl(),
        Importance(),
        Unchanged(),
    )
}
METHODS = ("avu", *_BASELINES, "retrain")
_FEW_ROWS = 50


class Step(NamedTuple):
    """`kl` is the estimate for this request alone. It is infinite if the request failed."""

    method: str
    statistic: Statistic
    kl: float
    notes: list[str]


def check_weights(weights: Weights, model: Model, rung: str) -> None:
    trained = weights.provenance.model, weights.provenance.learner, weights.unlearner.rung
    if trained != (model.lineage, "variational", rung):
        raise InputError(
            "the unlearner was trained with model={}, learner={} and statistic={}".format(*trained)
            + f", but this fit needs {model.lineage}, variational and {rung}"
        )


def take_step(
    method: str, own: Weights | None, model: Model, statistic: Statistic, request: Request
) -> Step:
    """The shipped network is the yardstick: it alone has a calibrated estimate of its error.

    Another method's estimate adds its distance from the network's result. Outside the trained
    range, and for a model without shipped weights, nothing is calibrated. There the whole of the
    series' last term counts as error too.
    """
    rung = statistic.rung
    if method in _BASELINES and rung_height(_BASELINES[method].needs) > rung_height(rung):
        raise InputError(
            f"method {method!r} needs third derivatives, which this model lacks; "
            "fit with statistic='cubic'"
        )
    shipped = shipped_weights(model.name, rung)
    closed_form, coarser = (Cubic(), Newton()) if rung == "cubic" else (Newton(), Unchanged())
    sizes = statistic.prior.mean.size, int(statistic.n_rows), int(request.rows.weight.sum())
    if sizes[1] < max(sizes[0], shipped.provenance.min_rows if shipped else _FEW_ROWS):
        coarser = Unchanged()  # with so few rows, later terms of the series need not be smaller

    def run(unlearner: Unlearner) -> Unlearned:
        return unlearner.unlearn(model, statistic.mean, statistic, request)

    def objection(weights: Weights | None) -> str | None:
        if weights is None:
            return f"no network has been trained for this {model.name} model"
        return weights.provenance.objection(*sizes)

    yardstick, notes = run(shipped.unlearner if shipped else closed_form), []
    closed = functools.cache(lambda: run(closed_form) if shipped else yardstick)
    if method != "avu":
        result = run(_BASELINES[method])
    elif reason := objection(own or shipped):
        method, result = closed_form.name, closed()
        notes.append(f"fell back to {method}: {reason}")
    else:
        result = run(own.unlearner) if own else yardstick

    kl = math.inf
    if int(yardstick.status) == int(result.status) == Status.OK:
        error = 0.0
        if shipped:
            calibration = shipped_calibration(model.name, rung)
            error = math.sqrt(calibration.step_estimate(float(yardstick.log_kl_estimate)))
        if result is not yardstick:
            error += math.sqrt(compiled_kl(result.posterior, yardstick.posterior))
        if objection(shipped):
            error += math.sqrt(compiled_kl(closed().posterior, run(coarser).posterior))
        kl = error**2
    return Step(method, result.statistic, kl if kl >= 0 else math.inf, notes)
