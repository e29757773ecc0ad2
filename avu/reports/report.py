"""What a report holds. `report.json` has the same keys, and a recipe fills those that it has."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Required, TypedDict

import numpy as np

from avu.certificates.certificate import Certificate
from avu.core.gaussian import Gaussian


@dataclass(frozen=True)
class Table:
    caption: str
    headers: Sequence[str]
    rows: Sequence[Sequence[object]]


@dataclass(frozen=True)
class Line:
    """A line without `x` is a level, drawn right across. A label's first word picks its colour."""

    label: str
    x: Sequence[float] | None
    y: Sequence[float]
    style: str = "o-"
    interval: tuple[Sequence[float], Sequence[float]] | None = None


@dataclass(frozen=True)
class Plot:
    """With `ticks`, x counts from zero along them."""

    caption: str
    x_label: str
    y_label: str
    lines: list[Line]
    log_x: bool = False
    log_y: bool = False
    ticks: list[str] | None = None


@dataclass(frozen=True)
class Findings:
    description: str
    verdict: list[str]
    tables: list[Table]
    plots: list[Plot]


class Setting(TypedDict):
    data: str
    model: str
    learner: str
    statistic: str
    statistic_size: int
    parts: dict[str, str]  # each plug-in's _target_
    replaced_parts: list[str]  # those that are not the default class
    rows: int
    test_rows: int
    parameters: int
    request_size: int
    kinds: list[str]
    failed_references: int


class MethodRow(TypedDict, total=False):
    """One method's figures in `report.json`. Every recipe gives the first four.

    Attributes:
        kl_median, kl_mean, kl_max, kl_p95: The KL to the refit over all requests: the conditional
            (5), or the marginal (4) for a method that moves draws.
        failed: Requests on which the method or the refit failed. Each counts as infinite.
        kl_kind: "exact", or "estimate" where the output depends on W_l.
        marginal, conditional, by_kind: The `median`, `mean`, `p95` and `max` of (4), of (5) over
            requests and draws, and for each kind of request, with its own `failed`.
        test_loss: The median expected log loss on the test rows, with standardised targets.
        seconds: The median time of a request, without compilation.
        reads: What the method is given.
    """

    kl_median: float
    kl_mean: float
    kl_max: float
    failed: int
    kl_p95: float
    kl_kind: str
    requests: int
    marginal: dict[str, float]
    conditional: dict[str, float]
    by_kind: dict[str, dict[str, float]]
    test_loss: float | None
    seconds: float
    reads: str
    within_statistic: bool  # false if the method had to be given more than the run's T(D)
    moves_draws: bool
    kl_lower_median: float
    kl_standard_error: float
    kl_of_predictions: dict[str, float]
    error_test: float
    total_variation: float
    total_variation_max: float
    total_variation_of_none: float


class Guesses(TypedDict, total=False):
    """How well the membership attack did on one group of rows."""

    auc: float
    auc_two_sided: float
    auc_interval: list[float]
    auc_gap_to_retrain_interval: list[float]
    tpr_at_1_percent_fpr: float
    tpr_interval: list[float]
    roc: dict[str, list[float]]


class Recovery(TypedDict):
    """How often each attacker picked an erased row out, and how well its direction came back."""

    picked: dict[str, float]
    trials: int
    cosine: float
    cosine_by_chance: float


class Attack(TypedDict, total=False):
    by_size: dict[str, Recovery]
    verdict: str
    failed: int
    erased: Guesses
    retained: Guesses
    informed: Guesses
    most_exposed: Guesses
    shifts: list[float]
    stayed: int
    overshot: int
    residual: float
    standard_error: float


class Audit(TypedDict, total=False):
    has_power: bool
    reason: str | None
    level: float
    trials: int
    canaries: int
    guesses: int
    methods: dict[str, Attack]


class Audits(TypedDict, total=False):
    membership: Audit
    membership_uniform: Audit
    membership_class: Audit
    poison: Audit
    reconstruction: Audit
    predictive_kl: dict[str, dict[str, float]]
    one_draw: dict[str, dict[str, float]]


class KlBySize(TypedDict):
    sizes: list[int]
    median: dict[str, list[float]]


class Contours(TypedDict, total=False):
    parameters: list[str]
    posteriors: dict[str, dict[str, np.ndarray]]


class Report(TypedDict, total=False):
    """The main experiment has a `setting`, another has `findings`, and a stored model neither."""

    format_version: int
    setting: Setting
    findings: Findings
    description: str
    subject: str  # the method that the verdict is about, if it is not avu
    methods: dict[str, MethodRow]
    certificates: Required[list[Certificate]]
    kl_by_size: KlBySize
    audits: Audits
    contours: Contours
    lambda_sweep: dict[str, dict[str, dict[str, list[float]]]]


def kl_summary(kls: Sequence[float] | np.ndarray) -> MethodRow:
    """A failed request has an infinite KL."""
    return {
        "kl_median": float(np.median(kls)),
        "kl_mean": float(np.mean(kls)),
        "kl_p95": float(np.quantile(kls, 0.95, method="higher")),
        "kl_max": float(np.max(kls)),
        "failed": int((~np.isfinite(kls)).sum()),
        "requests": len(kls),
    }


def contour_data(
    names: list[str], before: Gaussian | None, after: Gaussian | None, retrained: Gaussian
) -> Contours:
    """The pair of parameters that moved most, in standard deviations."""
    if after is None or len(names) < 2:
        return {}
    deviations = np.sqrt(np.diagonal(retrained.covariance))
    pair = np.sort(np.argsort(np.abs((before or after).mean - retrained.mean) / deviations)[-2:])
    posteriors = {
        label: {"mean": np.take(q.mean, pair), "covariance": np.array(q.covariance)[pair][:, pair]}
        for label, q in {"before": before, "after": after, "retrained": retrained}.items()
        if q is not None
    }
    return {"parameters": [names[i] for i in pair], "posteriors": posteriors}
