"""Versioned files of named arrays with a JSON header. Written atomically, read without pickle."""

import json
import os
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from avu.errors import InputError

_HEADER = "__header__"


def write_archive(
    path: Path, kind: str, version: int, header: Mapping[str, Any], arrays: Mapping[str, Any]
) -> None:
    """A kill at any moment leaves either the old file or the new one."""
    text = json.dumps({"format": kind, "version": version, **header})
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            np.savez(
                file,
                allow_pickle=False,
                **{_HEADER: np.frombuffer(text.encode(), np.uint8), **arrays},
            )
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_archive(path: Path, kind: str, version: int) -> tuple[dict[str, Any], dict[str, Any]]:
    if not path.is_file():
        raise InputError(f"there is no {kind} file at {path}")
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = dict(archive)
        header = json.loads(arrays.pop(_HEADER).tobytes())
        found = header["format"], int(header["version"])
    except (
        OSError, EOFError, KeyError, TypeError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error
    ) as error:  # fmt: skip
        raise InputError(f"the {kind} file {path} is corrupt; restore it or delete it") from error
    if found[0] != kind:
        raise InputError(f"{path} is a {found[0]} file, not a {kind} file")
    if found[1] > version:
        raise InputError(f"{path} has {kind} format {found[1]}, from a newer avu; upgrade avu")
    return header, arrays
