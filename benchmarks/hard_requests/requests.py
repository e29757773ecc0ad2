"""The kinds of request that strain an update which is a series about the old fit."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from benchmarks.hard_requests.models import NUMBERS, RARE, Subject


class Trial(NamedTuple):
    """A table to fit, the rows that are then learnt one at a time, and the requests that follow."""

    table: pd.DataFrame
    requests: list[pd.DataFrame]
    learnt: pd.DataFrame | None = None


def _by_label(rng: np.random.Generator, rows: pd.DataFrame) -> pd.DataFrame:
    return rows.sort_values("y", ascending=bool(rng.integers(2)), kind="stable")


def _part_of(rng: np.random.Generator, rows: pd.DataFrame) -> pd.DataFrame:
    ordered = _by_label(rng, rows) if rng.random() < 0.5 else rows
    return ordered[: rng.integers(1, max(len(rows), 2))]


def _singly(rows: pd.DataFrame) -> list[pd.DataFrame]:
    return [rows[i : i + 1] for i in range(len(rows))]


def by_influence(table: pd.DataFrame) -> pd.DataFrame:
    """By Cook's distance in a least-squares fit, so that the library has no say in it."""
    x = pd.get_dummies(table.drop(columns=["id", "y"]), dtype=float).fillna(0)
    axes, sizes, _ = np.linalg.svd(x.assign(one=1.0).to_numpy(), full_matrices=False)
    axes, y = axes[:, sizes > 1e-9 * sizes[0]], table["y"].to_numpy()
    leverage = (axes**2).sum(1).clip(max=0.99)
    return table.iloc[np.argsort(-((y - axes @ (y @ axes)) ** 2) * leverage / (1 - leverage) ** 2)]


def _outlying(rng: np.random.Generator, table: pd.DataFrame, column: str) -> Trial:
    """From 10 to 100,000,000 standard deviations. Half of them are below 300."""
    sds = 10 ** (rng.uniform(1, 2.5) if rng.random() < 0.5 else rng.uniform(2.5, 8))
    values = table[column].astype(float)
    sign = rng.choice([-1, 1]) if values.min() < 0 else 1
    values.iloc[-1] = np.round(values.mean() + sign * sds * values.std())
    table = table.assign(**{column: values})
    return Trial(table, [table[-1:]])


def small_category(rng: np.random.Generator, subject: Subject) -> Trial:
    table = subject.table(rng, rng.choice([2, 3, 5, 10, 20, 33]))
    return Trial(table, [_part_of(rng, table[table["plan"] == RARE])])


def interaction_cell(rng: np.random.Generator, subject: Subject) -> Trial:
    table = subject.table(rng, rng.choice([4, 10, 30]))
    table.loc[:1, "flag"] = 1
    return Trial(table, [_part_of(rng, table[(table["plan"] == RARE) & (table["flag"] == 1)])])


def one_user(rng: np.random.Generator, subject: Subject) -> Trial:
    """Rows that are alike. Half of such users are alone in their category."""
    size = int(rng.integers(2, 30))
    table = subject.table(rng, size + rng.choice([0, 3]), alike=True)
    table.loc[: size - 1, "id"] = 0
    return Trial(table, [table[:size]])


def outlying_feature(rng: np.random.Generator, subject: Subject) -> Trial:
    return _outlying(rng, subject.table(rng, 30), rng.choice(NUMBERS[:2]))


def several_outliers(rng: np.random.Generator, subject: Subject) -> Trial:
    """Two to four rows with a like error in one column, which leave singly among ordinary ones."""
    column, count = rng.choice(NUMBERS[:2]), int(rng.integers(2, 5))
    table = _outlying(rng, subject.table(rng, 30), column).table
    factors = rng.uniform(0.9, 1.1, count) * np.where(rng.random(count) < 0.2, 0.1, 1)
    table.loc[table.index[-count:], column] = np.round(table[column].iloc[-1] * factors)
    return Trial(table, _singly(table[-count - 2 :].sample(frac=1, random_state=rng)))


def outlying_target(rng: np.random.Generator, subject: Subject) -> Trial:
    return _outlying(rng, subject.table(rng, 30), "y")


def category_just_learnt(rng: np.random.Generator, subject: Subject) -> Trial:
    size = int(rng.integers(1, 4))
    table = subject.table(rng, size)
    joined = table[:size].sample(frac=1, random_state=rng)
    return Trial(table[size:], [joined] if rng.random() < 0.3 else _singly(joined), table[:size])


def rows_just_learnt(rng: np.random.Generator, subject: Subject) -> Trial:
    table = subject.table(rng, 30)
    ranked = by_influence(table)
    joined = ranked[ranked.groupby("plan")["plan"].transform("size") > 2][:2]
    return Trial(table.drop(joined.index), _singly(joined), joined)


def influential(rng: np.random.Generator, subject: Subject) -> Trial:
    table = subject.table(rng, 30)
    return Trial(table, [by_influence(table)[: rng.choice([1, 3, 10, 25])]])


def nearly_separable(rng: np.random.Generator, subject: Subject) -> Trial:
    """A few labels are swapped, and those rows, which hold the fit back, are erased first."""
    table, count = subject.table(rng, 30, rng.uniform(5, 30)), int(rng.integers(1, 4))
    table.iloc[-count:, table.columns.get_loc("y")] = table["y"].max() - table["y"][-count:]
    return Trial(table, [table[-count - rng.choice([0, 0, 10]) :]])


def drain(rng: np.random.Generator, subject: Subject) -> Trial:
    """All but a twentieth of a category, in the order of its labels, in at most 19 requests."""
    size = rng.choice([5, 10, 20, 60, 100])
    table = subject.table(rng, size)
    rows, step = _by_label(rng, table[:size])[: size - max(1, size // 20)], max(1, size // 20)
    return Trial(table, [rows[i : i + step] for i in range(0, len(rows), step)])


def drain_among_others(rng: np.random.Generator, subject: Subject) -> Trial:
    """Forty unrelated rows leave singly, either before a drain or between its requests."""
    table, own, _ = drain(rng, subject)
    others = _singly(table[table["plan"] != RARE].sample(40, random_state=rng))
    queues, turns = (iter(others), iter(own)), [0] * len(others) + [1] * len(own)
    order = rng.permutation(turns) if rng.random() < 0.5 else turns
    return Trial(table, [next(queues[turn]) for turn in order])


def one_label(rng: np.random.Generator, subject: Subject) -> Trial:
    """Single rows with low targets, from one common category or from the whole table."""
    table = subject.table(rng, 30)
    low = table[table["y"] < table["y"].mean()]
    within = low[low["plan"] == table["plan"].mode()[0]]
    return Trial(table, _singly((within if rng.random() < 0.5 and len(within) > 20 else low)[:40]))


class Kind(NamedTuple):
    """`count` is how many of them a subject gets in each round."""

    draw: Callable[[np.random.Generator, Subject], Trial]
    count: float
    suits: Callable[[Subject], bool] = lambda _: True


KINDS = {
    "part of a small category": Kind(small_category, 3),
    "part of an interaction's cell": Kind(interaction_cell, 6, lambda s: "formula" in s.options),
    "all the rows of one user": Kind(one_user, 2),
    "outlier in a feature": Kind(outlying_feature, 3),
    "several outliers": Kind(several_outliers, 1),
    "outlier in the target": Kind(outlying_target, 3, lambda s: not s.classifies),
    "category just learnt": Kind(category_just_learnt, 1, lambda s: s.takes_new_levels),
    "rows just learnt": Kind(rows_just_learnt, 0.5),
    "most influential rows": Kind(influential, 2),
    "nearly separable": Kind(nearly_separable, 2, lambda s: s.classifies),
    "stream that drains a category": Kind(drain, 0.6),
    "stream of one label": Kind(one_label, 0.25),
    "drain among other requests": Kind(drain_among_others, 0.25),
}

# Public tables: the target, and the arguments of `avu.fit`.
PUBLIC: dict[str, tuple[str | int, dict[str, Any]]] = {
    "adult_10k": (-1, {}),
    "german_credit": ("class", {}),
    "heart_cleveland": ("num", {"model": "ordinal", "categorical": ["cp", "restecg", "thal"]}),
    "australian": ("class", {}),
    "roaches": ("y", {"model": "negative_binomial"}),
    "concrete": (-1, {"model": "student_t"}),
}


def public_table(folder: Path, name: str) -> pd.DataFrame:
    frame = pd.read_csv(folder / f"{name}.csv", sep=None, engine="python", na_values="?").dropna()
    target = PUBLIC[name][0]
    frame = frame.rename(columns={frame.columns[target] if target == -1 else target: "y"})
    return frame.assign(id=range(len(frame))).reset_index(drop=True)


def public_trials(table: pd.DataFrame) -> Iterator[tuple[str, Trial]]:
    """The most extreme rows of each number, and the three rarest categories that have two rows."""
    columns = table.drop(columns=["id", "y"])
    discrete = [name for name in columns if columns[name].nunique() < 50]
    for name in columns.drop(columns=discrete).select_dtypes("number"):
        furthest = (columns[name] - columns[name].mean()).abs().nlargest(3).index
        yield "public: most extreme rows", Trial(table, _singly(table.loc[furthest]))
    counts = pd.concat({name: columns[name].astype(str).value_counts() for name in discrete})
    for name, level in counts[counts > 1].nsmallest(3).index:
        rows = table[table[name].astype(str) == level].sort_values("y", kind="stable")
        yield "public: rarest category", Trial(table, _singly(rows[:-1][:20]))
