"""Measures every method on one request, and pools the requests into the rows of a report."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from avu.reports.report import summary
from avu.research.neural import metrics
from avu.research.neural.comparison import Comparison, Figures
from avu.unlearners.scrubs.scrub import Scrub

# A researcher's own measure of one method on one request. It may give several figures, by name.
Metric: TypeAlias = Callable[[metrics.Margins], float | Mapping[str, float]]
_KLOMS = [f"klom_{group}" for group in metrics.GROUPS]


@dataclass
class Results:
    """What an evaluation has measured so far.

    Attributes:
        own_metrics: By name.
        figures: For each method and each kind of request, the figures of every request.
        margins: The arrays of the file of margins, by name.
        errors: Why each method that failed did so.
        failures: Why each other part of the report that failed did so.
    """

    own_metrics: Mapping[str, Metric]
    figures: dict[str, dict[str, list[Figures]]] = field(default_factory=dict)
    margins: dict[str, Any] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    @contextmanager
    def attempt(self, part: str) -> Iterator[None]:
        """Records an exception as the failure of one part, so that the rest is still written."""
        try:
            yield
        except Exception as error:  # the user's own code can raise anything
            self.failures.setdefault(part, f"{type(error).__name__}: {error}".splitlines()[0])

    def add(self, kind: str, comparison: Comparison, methods: Mapping[str, Scrub]) -> None:
        """Measures the methods and retraining on one request."""
        every = {**methods, "retrain": None}
        place = f"{kind}/{len(self.figures.get('retrain', {}).get(kind, []))}"
        joined, attacked = None, dict[str, Any]()
        if len(comparison.retrained) >= metrics.MIN_FOR_U_LIRA:
            joined, attacked = comparison.attacked(every)
            self.margins[f"{place}/joined"] = joined
        for name, outcome in comparison.outcomes(every).items():
            margins, figures = comparison.margins(outcome), comparison.scores(outcome)
            figures["u_lira"] = np.nan if joined is None else metrics.u_lira(attacked[name], joined)
            figures["relearning_epochs"] = np.nan
            if outcome.error:
                self.errors.setdefault(name, outcome.error)
            else:
                figures["relearning_epochs"] = comparison.relearning_epochs(outcome)
                figures |= self._own(margins)
            figures["failed"] = bool(outcome.error)
            self.figures.setdefault(name, {}).setdefault(kind, []).append(figures)
            shared = {f"{place}/{key}": own for key, own in margins._asdict().items()}
            self.margins |= shared | {f"{place}/unlearned/{name}": shared[f"{place}/unlearned"]}
            del self.margins[f"{place}/unlearned"]
            if joined is not None:
                self.margins[f"{place}/attacked/{name}"] = attacked[name]

    def _own(self, margins: metrics.Margins) -> Figures:
        figures: Figures = {}
        for name, metric in self.own_metrics.items():
            with self.attempt(f"the metric {name}"):
                found = metric(metrics.Margins(*map(np.array, margins)))  # it may write to them
                named = found if isinstance(found, Mapping) else {"": found}
                figures |= {f"{name}_{key}".rstrip("_"): float(own) for key, own in named.items()}
        return figures

    @property
    def withheld(self) -> dict[str, str]:
        """Why KLoM says nothing for some kinds: doing nothing is within twice the floor."""
        reasons = {}
        for kind in self.figures["retrain"]:
            none, floor = (_mean(self.figures[name][kind])["klom"] for name in ("none", "retrain"))
            if not none > 2 * floor:
                reasons[kind] = f"doing nothing has {none:.3g}, and the floor is {floor:.3g}"
        return reasons

    def rows(self) -> dict[str, dict[str, Any]]:
        """Gives each method's mean figures, over all the requests and `by_kind`."""
        withheld, rows = self.withheld, {}
        for name, measured in self.figures.items():
            by_kind = {
                kind: [
                    own | dict.fromkeys(_KLOMS if kind in withheld else [], np.nan) for own in each
                ]
                for kind, each in measured.items()
            }
            pooled = [own for each in by_kind.values() for own in each]
            kloms = [
                max(own[key] for key in _KLOMS) for own in pooled if not np.isnan(own[_KLOMS[0]])
            ]
            quantity = "klom" if kloms else "predictive_kl"
            rows[name] = {
                **_mean(pooled),
                **summary("information", [own["information"] for own in pooled]),
                **summary(quantity, kloms or [own[quantity] for own in pooled]),
                # The information of a method without noise is infinite, and that is no failure.
                **{"failed": sum(own["failed"] for own in pooled), "requests": len(pooled)},
                **{"quantity": quantity, "kl_kind": "estimate", "error": self.errors.get(name)},
                "by_kind": {kind: _mean(each) for kind, each in by_kind.items()},
            }
        return rows


def _mean(requests: list[Figures]) -> Figures:
    """A figure that some request lacks is NaN, unless it is a KLoM that was withheld there."""
    means = {}
    for key in dict.fromkeys(key for own in requests for key in own):
        values = np.array([own.get(key, np.nan) for own in requests], float)
        values = values[~np.isnan(values)] if key in _KLOMS else values
        means[key] = float(values.mean()) if len(values) else np.nan
    failed = sum(own["failed"] for own in requests)
    return means | {"klom": max(means[key] for key in _KLOMS), "failed": failed}
