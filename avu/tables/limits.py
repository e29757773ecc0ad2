"""The largest inputs that avu accepts. Anything larger is refused before the work starts."""

from avu.errors import InputError

MAX_ROWS = 20_000_000
MAX_STREAMED_ROWS = 200_000_000
MAX_FILE_BYTES = 2 * 2**30
MAX_CELLS = 500_000_000
MAX_PARAMETERS = 5000
MAX_LEVELS = 1000
MAX_CLASSES = 32
MAX_MAGNITUDE = 1e50


def check_limit(count: int, limit: int, what: str, remedy: str) -> None:
    if count > limit:
        raise InputError(f"{count:,} {what} is past the limit of {limit:,}; {remedy}")
