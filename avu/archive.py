"""Versioned files of named arrays with a JSON header. Written atomically, read without pickle."""

import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from avu.errors import AvuWarning, InputError

_HEADER = "__header__"
# The trained weights that come with avu, and their calibration.
SHIPPED = Path(__file__).parent / "shipped"


def write_archive(
    path: Path,
    kind: str,
    version: int,
    header: Mapping[str, Any],
    arrays: Mapping[str, Any],
    mode: int = 0o666,
) -> None:
    """A kill or a full disk leaves either the old file or the new one. `mode` is for a new file."""
    text = json.dumps({"format": kind, "version": version, **header})
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:  # noqa: PTH123
            if path.exists():
                partial.chmod(path.stat().st_mode)
            np.savez(
                file,
                allow_pickle=False,
                **{_HEADER: np.frombuffer(text.encode(), np.uint8), **arrays},
            )
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path} ({error.strerror}); it is unchanged") from error
    finally:
        partial.unlink(missing_ok=True)
    if os.name == "posix":  # the rename itself must survive a power cut
        try:
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
        except OSError as error:  # an error would say that the file is unchanged
            message = f"{path} is written, but a power cut could undo that ({error.strerror})"
            warnings.warn(message, AvuWarning, stacklevel=2)


def read_archive(path: Path, kind: str, version: int) -> tuple[dict[str, Any], dict[str, Any]]:
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"cannot read the {kind} file {path} ({error.strerror})") from error
    try:
        with file, np.load(file, allow_pickle=False) as archive:
            # NumPy may stop short of a member's end, where its checksum is compared.
            if archive.zip.testzip():
                raise ValueError("a checksum does not match")
            arrays = dict(archive)
        header = json.loads(arrays.pop(_HEADER).tobytes())
        found = header["format"], int(header["version"])
    except Exception as error:  # a damaged archive fails in many ways inside the libraries
        raise InputError(
            f"{path} is corrupt, truncated or not a {kind} file; restore or replace it"
        ) from error
    if found[0] != kind:
        raise InputError(f"{path} is a {found[0]} file, not a {kind} file")
    if found[1] > version:
        raise InputError(
            f"{path} has {kind} format {found[1]}, from a newer version of avu; upgrade avu"
        )
    return header, arrays
