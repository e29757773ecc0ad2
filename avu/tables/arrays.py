"""Reads labelled arrays for neural networks: images as idx files, or any features as .npz."""

import gzip
import math
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from avu.core.errors import InputError
from avu.core.rows import Rows
from avu.tables.table import MAX_CLASSES, MAX_FILE_BYTES, check_limit, if_damaged

# MNIST's file names, and the first bytes of an idx file of that type.
_IDX_PARTS = ("train-images", "train-labels", "t10k-images", "t10k-labels")
_UNSIGNED_BYTES = b"\0\0\x08"


class Labelled(NamedTuple):
    """A classification data set, as flat float32 rows with classes numbered from zero.

    Attributes:
        name: The name of its file or folder.
        train: The training rows. Values that were stored as bytes are scaled to [0, 1].
        test: The test rows, or None if the source has none of its own.
        n_classes: The number of classes.
        shape: The shape of a row before it was flattened, such as an image's height and width.
    """

    name: str
    train: Rows
    test: Rows | None
    n_classes: int
    shape: tuple[int, ...]


def read_labelled(source: str) -> Labelled:
    """Reads a classification data set.

    Args:
        source: "digits" for scikit-learn's digits, an .npz file, or a folder with one such file or
            with MNIST's four idx files. An .npz file holds x and y, or x_train, y_train, x_test and
            y_test.

    Returns:
        The data set.

    Raises:
        InputError: If the source is missing, damaged or too large, or its arrays do not match.
    """
    if source == "digits":
        from sklearn.datasets import load_digits

        images, labels = load_digits(return_X_y=True)
        return _labelled(source, [images.reshape(-1, 8, 8) / 16, labels])
    path = Path(source)
    if not path.exists():
        raise InputError(f"there is no file or folder {path}")
    if path.is_dir() and not _idx_files(path, _IDX_PARTS[0]):
        if len(archives := list(path.glob("*.npz"))) != 1:
            raise InputError(
                f"{path} must hold {_IDX_PARTS[0]}-idx3-ubyte and the other idx files, or one .npz"
            )
        path = archives[0]
    arrays = [_read_idx(path, part) for part in _IDX_PARTS] if path.is_dir() else _read_npz(path)
    return _labelled(path.name, arrays)


def with_test_rows(data: Labelled, fraction: float, rng: np.random.Generator) -> tuple[Rows, Rows]:
    """Gives shuffled training rows and test rows.

    The test rows are the data set's own. If it has none, `fraction` of the others are held out.
    """
    rows = data.train.take(rng.permutation(len(data.train.y)))
    if data.test is not None:
        return rows, data.test
    count = max(1, int(fraction * len(rows.y)))
    return rows.take(slice(count, None)), rows.take(slice(count))


def _idx_files(folder: Path, part: str) -> list[Path]:
    return sorted(path for path in folder.glob(f"{part}[-.]idx*") if path.is_file())


def _read_idx(folder: Path, part: str) -> np.ndarray:
    if not (files := _idx_files(folder, part)):
        raise InputError(f"{folder} has no idx file that starts with {part}")
    path = files[0]
    with path.open("rb") as plain:
        compressed = plain.read(2) == b"\x1f\x8b"
    with (
        if_damaged(f"{path} is truncated or not an idx file of bytes"),
        gzip.open(path) if compressed else path.open("rb") as file,
    ):
        if file.read(3) != _UNSIGNED_BYTES:
            raise ValueError("it is not of unsigned bytes")
        shape = np.frombuffer(file.read(4 * file.read(1)[0]), ">u4").tolist()
        check_limit(math.prod(shape), MAX_FILE_BYTES // 4, f"values in {path}", "use fewer images")
        return np.frombuffer(file.read(math.prod(shape) + 1), np.uint8).reshape(shape)


def _read_npz(path: Path) -> list[np.ndarray]:
    with if_damaged(f"{path} is not a readable .npz file of plain arrays"):
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
        check_limit(unpacked, MAX_FILE_BYTES, f"unpacked bytes in {path}", "use fewer rows")
        with np.load(path, allow_pickle=False) as arrays:
            for names in (["x_train", "y_train", "x_test", "y_test"], ["x", "y"]):
                if set(names) <= set(arrays):
                    return [arrays[name] for name in names]
            raise InputError(
                f"{path} has the arrays {list(arrays)}; it needs x and y, or x_train, y_train, "
                "x_test and y_test"
            )


def _labelled(name: str, arrays: list[np.ndarray]) -> Labelled:
    parts, classes = [], np.unique(arrays[1])
    if len(classes) < 2 or (classes.dtype.kind == "f" and not np.isfinite(classes).all()):
        raise InputError(f"{name} needs at least two classes, and no missing label")
    check_limit(len(classes), MAX_CLASSES, f"classes in {name}", "the labels must be classes")
    for x, y in zip(arrays[::2], arrays[1::2], strict=True):
        one_label_each = x.ndim > 1 and y.shape in [(len(x),), (len(x), 1)]
        if not (one_label_each and x.size and x.dtype.kind in "biuf"):
            raise InputError(
                f"{name} has inputs of shape {x.shape} and labels of shape {y.shape}; "
                "it needs numbers, and one label for each row"
            )
        if x.shape[1:] != arrays[0].shape[1:] or not np.isin(y, classes).all():
            raise InputError(f"the test rows of {name} differ from the others in shape or classes")
        brightest = np.float32(255 if x.dtype == np.uint8 else 1)
        flat = x.reshape(len(x), -1).astype(np.float32) / brightest
        if len(bad := np.flatnonzero(~np.isfinite(flat).all(1))):
            raise InputError(f"row {bad[0]} (counting from 0) of {name} is not finite")
        codes = np.searchsorted(classes, y.ravel()).astype(np.float32)
        parts.append(Rows(flat, codes, np.zeros_like(codes), np.ones_like(codes)))
    test = parts[1] if len(parts) > 1 else None
    return Labelled(name, parts[0], test, len(classes), arrays[0].shape[1:])
