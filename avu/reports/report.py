"""What a report holds. `report.json` has the same keys, and a recipe fills those that it has."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Required, TypedDict

import numpy as np

from avu.certificates.certificate import Certificate
from avu.core.arrays import Array
from avu.core.gaussian import Gaussian

# What a recipe can measure its methods by, in nats: its keys' prefix, and its name in a table.
QUANTITIES = {
    "kl": "KL",
    "kl_upper": "KL to exact Bayes",
    "point_error": "error of the point",
    "information": "information",
    "klom": "KLoM",
    "predictive_kl": "predictive KL",
}


@dataclass(frozen=True)
class ReportTable:
    """A table in a report.

    Attributes:
        caption: The sentence that is shown above it.
        headers: Each column's heading.
        rows: Its cells, which are formatted when it is shown. None is shown as a dash.
    """

    caption: str
    headers: Sequence[str]
    rows: Sequence[Sequence[object]]


@dataclass(frozen=True)
class Line:
    """One series of a `Plot`.

    Attributes:
        label: Its name in the legend. The first word picks its colour, so a method keeps its own.
        x, y: Its points, with a gap where y is not finite. If `x` is None, the line is a level at
            the first y, drawn right across.
        style: A matplotlib format string, for its markers and dashes.
        interval: The lower and the upper ends of an error bar at each point, or None.
    """

    label: str
    x: Sequence[float] | None
    y: Sequence[float]
    style: str = "o-"
    interval: tuple[Sequence[float], Sequence[float]] | None = None


@dataclass(frozen=True)
class Plot:
    """A plot as data, which `avu.reports.plots` draws.

    Attributes:
        caption: What it shows. No two plots of a report may have the same one.
        x_label, y_label: What the axes are called.
        lines: The series, in the legend's order.
        log_x, log_y: Whether each axis is logarithmic.
        ticks: Names for the places x = 0, 1, 2 and so on, or None for an axis of numbers.
    """

    caption: str
    x_label: str
    y_label: str
    lines: list[Line]
    log_x: bool = False
    log_y: bool = False
    ticks: list[str] | None = None


@dataclass(frozen=True)
class Findings:
    """What a recipe says about its own results, in place of the main experiment's layout.

    Attributes:
        description: What was run, and on which data.
        verdict: The sentences that sum up the results.
        tables, plots: The results, in the order in which they are shown.
    """

    description: str
    verdict: list[str]
    tables: list[ReportTable]
    plots: list[Plot]


class Setting(TypedDict):
    """The table, the model and the parts that the main experiment ran with."""

    data: str
    model: str
    learner: str
    family: str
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
    """One method's figures in `report.json`.

    A recipe gives `failed`, `requests`, and the `_median`, `_mean`, `_p95` and `_max` of one of the
    `QUANTITIES`. Equation numbers are those of Jose and Simeone (2021).

    Attributes:
        kl_median, kl_mean, kl_max, kl_p95: The KL to the refit over all requests: the conditional
            (5), or the marginal (4) for a method that moves draws.
        kl_to_exact: The KL from the method's distribution to the exact retained posterior, as the
            median over the first few requests of the bracket's lower end. It is an estimate, which
            errs low. `kl_to_exact_standard_error` is its Monte Carlo error.
        kl_upper_median: The bracket's upper end, over the requests for which NUTS was run.
            `kl_standard_error` is its error, and `kl_lower_median` the lower end on those requests.
        point_error_median: For `experiment=wide`, half the squared distance to the refit's mode,
            in the refit's Hessian.
        information_median: For a neural network, the KL between a scrubbed network and its retrain
            from the same seed, both under the scrub's noise.
        klom, u_lira: For a neural network, their means over the requests. `klom` is the largest of
            `klom_erased`, `klom_retained` and `klom_test`, and is None where it is withheld.
        failed: Requests on which the method or the refit failed. Each counts as infinite.
        kl_kind: "exact", or "estimate" where the output depends on W_l.
        marginal, conditional, by_kind: The `median`, `mean`, `p95` and `max` of (4), of (5) over
            requests and draws, and for each kind of request, with its own `failed`.
        test_loss: The median expected log loss on the test rows, with standardised targets.
        seconds: The median time of a request, without compilation.
        seconds_with_draws: The same with 1,000 draws of the result, or effective draws for NUTS.
        quantity: Which of the `QUANTITIES` is the headline, if it is not the first that it has.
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
    kl_to_exact: float
    kl_to_exact_standard_error: float
    seconds_with_draws: float
    quantity: str
    kl_upper_median: float
    point_error_median: float
    information_median: float
    klom: float | None
    u_lira: float | None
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
    """How well an erased row could be read back, for one size of request.

    Attributes:
        picked: For each attacker, the share of the trials in which it chose the right guess.
        trials: How many requests were attacked.
        cosine: The median absolute cosine of the recovered direction with the erased row's.
        cosine_by_chance: The same against the wrong guesses.
    """

    picked: dict[str, float]
    trials: int
    cosine: float
    cosine_by_chance: float


class Attack(TypedDict, total=False):
    """One audit's result for one method. Each audit fills the keys that it has."""

    by_size: dict[str, Recovery]
    verdict: str
    strongest: str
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
    """An attack on every method. It has power only if it tells its controls apart."""

    has_power: bool
    reason: str | None
    level: float
    trials: int
    canaries: int
    guesses: int
    methods: dict[str, Attack]


class Audits(TypedDict, total=False):
    """The audits that a run made, by name."""

    membership: Audit
    membership_uniform: Audit
    membership_class: Audit
    poison: Audit
    reconstruction: Audit
    predictive_kl: dict[str, dict[str, float]]
    one_draw: dict[str, dict[str, float]]


class KlBySize(TypedDict):
    """Each method's median KL to the refit, for each number of erased rows."""

    sizes: list[int]
    median: dict[str, list[float]]


class Contours(TypedDict, total=False):
    """The marginal posteriors of two parameters, for a plot."""

    parameters: list[str]
    posteriors: dict[str, dict[str, np.ndarray]]


class Marginal(TypedDict, total=False):
    """One parameter's density under the exact posterior and two approximations, for a plot."""

    parameter: str
    edges: np.ndarray  # of the bins of the histogram `exact`
    exact: np.ndarray
    grid: np.ndarray  # where `gaussian` and `unlearned` are evaluated
    gaussian: np.ndarray
    unlearned: np.ndarray


class Report(TypedDict, total=False):
    """All that an evaluation found, as `report.json` and `report.html` show it.

    The main experiment's report has a `setting`, and another recipe's has `findings`. That of a
    stored model has a `description` in their place.
    """

    format_version: int
    setting: Setting
    findings: Findings
    description: str
    subject: str  # the method that the verdict is about, if it is not avu
    methods: dict[str, MethodRow]
    certificates: Required[list[Certificate]]
    failures: dict[str, str]  # why each part that is missing from the report failed
    klom_withheld: dict[str, str]  # the reason, for each such kind of request
    kl_by_size: KlBySize
    audits: Audits
    contours: Contours
    marginal: Marginal
    lambda_sweep: dict[str, dict[str, dict[str, list[float]]]]


def spread(values: Sequence[float] | Array) -> dict[str, float]:
    """Returns the median, the mean, the 95th percentile and the maximum.

    The percentile is one of the values, so that infinite ones need no special case.

    Args:
        values: At least one figure. A failure is given as infinity.

    Returns:
        The four figures, under the keys `median`, `mean`, `p95` and `max`.
    """
    return {
        "median": float(np.median(values)),
        "mean": float(np.mean(values)),
        "p95": float(np.quantile(values, 0.95, method="higher")),
        "max": float(np.max(values)),
    }


def summary(quantity: str, values: Sequence[float] | Array) -> MethodRow:
    """Summarises one method's results.

    Args:
        quantity: What was measured, as a key of `QUANTITIES`.
        values: One for each request. It is infinite where the request failed.

    Returns:
        The `spread` of the values under keys such as `kl_median`, and the counts of requests.
    """
    row: Any = {f"{quantity}_{name}": value for name, value in spread(values).items()}
    return row | {"failed": int((~np.isfinite(values)).sum()), "requests": len(values)}


def headline(row: Mapping[str, Any]) -> tuple[str, float]:
    """Finds a method's main figure, whichever recipe measured it.

    Args:
        row: A `MethodRow`, with the median of at least one of the `QUANTITIES`.

    Returns:
        The key of its `quantity`, or else of the first that it has, and the median in nats.
    """
    quantity = row.get("quantity") or next(name for name in QUANTITIES if f"{name}_median" in row)
    return quantity, float(row[f"{quantity}_median"])


def contour_data(
    names: list[str], before: Gaussian | None, after: Gaussian | None, retrained: Gaussian
) -> Contours:
    """Chooses the two parameters that moved most, in standard deviations, for a plot.

    Args:
        names: The parameters' names.
        before, after, retrained: The original, unlearned and refitted posteriors.

    Returns:
        The pair's marginal under each. It is empty if the request failed, or there is no pair.
    """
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
