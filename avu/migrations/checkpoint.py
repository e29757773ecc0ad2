"""Upgrades a training checkpoint of format 1 or 2, as a JSON header and arrays."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

from avu.core.errors import warn

# Format 1 numbered its arrays, and 2 names them. Both held a hash of their settings, which cannot
# be upgraded. Format 3 holds the settings themselves, and a digest of the user's own code.
VERSION = 3
_NO_CODE = hashlib.sha256().hexdigest()


def upgraded(
    header: dict[str, Any],
    arrays: dict[str, Any],
    names: Sequence[str],
    read_config: Callable[[], dict[str, Any]],
    code: str,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the header and the arrays in today's format.

    Args:
        header, arrays: As they were stored.
        names: Today's names of the arrays, in the order of the training state's leaves.
        read_config: Gives the `config.yaml` beside the checkpoint. A run refused other settings
            before it rewrote that file, so the file has the settings of the checkpoint.
        code: The digest of the user's code as it is now.
    """
    if header["version"] == VERSION:
        return header, arrays
    if header["version"] == 1:
        arrays = {name: arrays[str(i)] for i, name in enumerate(names) if str(i) in arrays}
    if "code" not in header and code != _NO_CODE:
        warn("this checkpoint is too old to show whether your own code was edited since")
    return {"config": read_config(), "code": header.get("code", code)}, arrays
