"""The terms of a formula that give groups their own effects, written as in lme4: (1 + x | g)."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from avu.core.errors import InputError
from avu.tables.cells import Column, meaning

# Each term's factors, with whether a categorical one leaves out its reference level.
Terms = list[list[tuple[str, bool]]]
# A float holds a whole number of so many bits exactly.
_BITS = 52


class GroupTerm(NamedTuple):
    """The effects that one term gives each level of one grouping factor.

    Attributes:
        columns: Those whose values together name a group.
        intercept: Whether each group has its own intercept.
        slopes: The terms of which each group has its own coefficient.
        correlated: False if the term was written with ||.
    """

    columns: Sequence[str]
    intercept: bool
    slopes: Terms
    correlated: bool

    @property
    def factor(self) -> str:
        """The expression that computes each row's `group_codes`, and names their column."""
        return f"group({', '.join(f'`{name}`' for name in sorted(self.columns))})"


def split_off(text: str) -> tuple[str, list[tuple[str, bool, str]]]:
    """Takes the group terms out of a formula, which formulaic cannot parse with them.

    Returns:
        The rest of the formula. For each term, the text before its bar, whether the bar is single,
        and the text after it.

    Raises:
        InputError: If such a term is not simply added to the others.
    """
    from formulaic.parser.algos.tokenize import tokenize  # slow to import

    # Quoted names and calls are single tokens, and may hold any character.
    marks = [
        (at, text[at])
        for token in tokenize(text)
        if token.kind and token.kind.value in ("operator", "context")
        for at in range(token.source_start or 0, (token.source_end or 0) + 1)
    ]
    rest, terms, depth, done, start, bars = "", [], 0, 0, 0, list[int]()
    for at, mark in marks:
        depth += (mark == "(") - (mark == ")")
        if mark == "(" and depth == 1:
            start, bars = at, []
        elif mark == "|" and depth == 1:
            bars.append(at)
        elif mark == ")" and not depth and bars:
            before, after = text[done:start].rstrip(), text[at + 1 :].lstrip()
            added = before.endswith(("+", "~")) and after[:1] in ("", "+", "-")
            if not (
                added
                and "~" in text[:start]
                and bars[-1] - bars[0] < 2
                and text[start + 1 : bars[0]].strip()
            ):
                raise InputError(
                    f"cannot read the formula's {text[start : at + 1]}; add each such term by "
                    "itself, as in 'y ~ x + (1 + x | subject) + (1 | item)'"
                )
            terms.append((text[start + 1 : bars[0]], len(bars) == 1, text[bars[-1] + 1 : at]))
            rest, done = rest + (f"{before} 1" if before[-1] == "~" else before[:-1]), at + 1
    return rest + text[done:], terms


def group_codes(labels: Sequence[Column]) -> Column:
    """Hashes each row's labels to one whole number, so that a model need not keep their names.

    Args:
        labels: The text of each column that names the group.
    """
    rows = list(zip(*(own.tolist() for own in labels), strict=True))

    def code(row: tuple[str, ...]) -> int:
        plain = [own if own.isdecimal() else meaning(own) for own in row]
        text = repr(list(map(str, plain))).encode(errors="replace")
        return 1 + (int.from_bytes(hashlib.blake2b(text, digest_size=8).digest()) >> 64 - _BITS)

    codes = {row: code(row) for row in set(rows)}
    return np.fromiter(map(codes.__getitem__, rows), float, len(rows))
