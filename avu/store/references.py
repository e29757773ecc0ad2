"""Checks the caller's own text on a receipt. The log keeps it for good, so it may hold no ID."""

import re
from collections.abc import Iterable

from avu.core.errors import InputError
from avu.tables.table import as_text, check_limit

# A reference's length, and that of an ID which is unlikely to be in it by chance. Chosen by hand.
_LONGEST, _TELLING_ID = 1000, 4
_DIGIT, _LETTER, _EITHER = r"\d", r"[^\W\d_]", r"[^\W_]"


def reference_text(reference: object) -> str | None:
    """Gives a reference as text, or None. It raises `InputError` past 1,000 characters."""
    text = None if reference is None else str(reference)
    check_limit(len(text or ""), _LONGEST, "characters in a reference", "shorten it")
    return text


def require_no_id(reference: object, ids: Iterable[str]) -> None:
    """Refuses a reference that holds one of a request's IDs, in any letter case.

    A part of a longer number or word is not the ID, so "ticket 8841" holds neither 8 nor 41. A long
    ID also counts where only the kind of character changes, as 1003 does in "user1003".

    Args:
        reference: What the caller gave.
        ids: Those of the request, whether or not the model has them.
    """
    text = as_text(reference_text(reference)).casefold()
    for id in ids:
        if (word := id.casefold()) and word in text:
            before, after = (_DIGIT if end.isdigit() else _LETTER for end in (word[0], word[-1]))
            if len(word) < _TELLING_ID:
                before = after = _EITHER
            if re.search(f"(?<!{before}){re.escape(word)}(?!{after})", text):
                raise InputError(
                    f"the reference holds the ID {id!r} of this request, and the log would keep "
                    "it for good; reword the reference. Nothing was changed"
                )
