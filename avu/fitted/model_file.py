"""Reading, locking and replacing a model file.

Each update writes a whole new file and renames it over the old one. So the file is always one
model or the other, and has no free pages in which an erased row's hash could linger.
"""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from avu.archive import read_archive, write_archive
from avu.errors import InputError
from avu.fitted.ledger import Ledger

# Version 2 added draws and NumPyro models, and version 3 sketches and users' likelihoods.
_KIND, _VERSION = "model", 3
_LOCK_SECONDS = 600


def read_ledger(path: Path) -> Ledger:
    parts = read_archive(path, _KIND, _VERSION)
    try:
        return Ledger.from_parts(*parts)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is corrupt: its parts do not fit together; restore it or fit again"
        ) from error


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold the file against other writers. The operating system releases it after a kill."""
    path = path.resolve()
    if not path.parent.is_dir():
        raise InputError(f"there is no folder {path.parent}")
    lock = filelock.FileLock(path.with_name(f"{path.name}.lock"), is_singleton=True)
    try:
        lock.acquire(timeout=_LOCK_SECONDS)
    except filelock.Timeout as error:
        raise InputError(
            f"another process has held {path} for {_LOCK_SECONDS} s; try again later"
        ) from error
    except OSError as error:
        raise InputError(f"cannot lock {path} ({error.strerror}); it is unchanged") from error
    try:
        yield
    finally:
        lock.release()


def write_ledger(path: Path, ledger: Ledger, overwrite: bool) -> None:
    """Unless `overwrite`, refuse to undo a request that the file already records."""
    path = path.resolve()
    with locked(path):
        if (
            not overwrite
            and (stored := stored_ledger(path))
            and stored.key == ledger.key
            and stored.log != ledger.log[: len(stored.log)]
        ):
            raise InputError(
                f"{path} records requests that this copy lacks, "
                "and saving would bring their rows back; "
                "load it again and repeat your request, or pass overwrite=True"
            )
        # What a killed writer left behind may hold rows that are being erased now.
        for leftover in path.parent.glob(f"{glob.escape(path.name)}.[0-9]*.partial"):
            leftover.unlink()
        write_archive(path, _KIND, _VERSION, *ledger.parts(), mode=0o600)


def stored_ledger(path: Path) -> Ledger | None:
    """What is at `path`, if that is a model."""
    try:
        return read_ledger(path)
    except InputError:
        return None
