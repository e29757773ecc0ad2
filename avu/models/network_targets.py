"""What a user's network predicts: classes, in any of their usual codings, or numbers."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import jax.numpy as jnp
import numpy as np

from avu.core.arrays import Array
from avu.core.errors import InputError

MAX_CLASSES = 1000


@dataclass(frozen=True)
class Targets:
    """The form of a network's targets. A regression counts as one class.

    Attributes:
        coding: "labels" are class numbers beside logits, "one-hot" marks the class among them,
            "binary" is 0 or 1 beside a single logit, and "numbers" are a regression's.
        n_classes: How many classes the outputs stand for.
        shape, dtype: Those of one row's target.
    """

    coding: Literal["labels", "one-hot", "binary", "numbers"]
    n_classes: int
    shape: tuple[int, ...]
    dtype: Any

    @classmethod
    def of(cls, outputs: tuple[int, ...], y: Any, slopes: np.ndarray) -> Self:
        """Reads the form from a first batch.

        Args:
            outputs: The shape of the network's output for one row.
            y: The batch's targets.
            slopes: The loss's derivative in the outputs, where all the outputs are 30.
                It tells a cross-entropy, which is at most 1 there and is 0 for a label of 1, from
                a regression's loss whose targets happen to be 0 and 1.

        Raises:
            InputError: If there are too many classes, or several labels for a row.
        """
        shape, width = y.shape[1:], int(np.prod(outputs))
        whole = y.dtype.kind in "iub"
        if len(outputs) == 1 and width > 1 and y[0].size == 1 and whole:
            found = cls("labels", width, shape, y.dtype)
        elif len(outputs) == 1 and width > 1 and shape == outputs and _sums_to_zero(slopes):
            found = cls("one-hot", width, shape, y.dtype)
        elif width == 1 == y[0].size and np.allclose(slopes.ravel(), 1.0 - y.ravel(), atol=1e-3):
            found = cls("binary", 2, shape, y.dtype)
        elif whole and len(outputs) > 1 and shape == outputs[:-1]:
            raise InputError(
                "each row has several labels, as in a language model; a network may predict one "
                "class for a row, or numbers"
            )
        else:
            found = cls("numbers", 1, shape, y.dtype)
        if found.n_classes > MAX_CLASSES:
            raise InputError(f"a network may have {MAX_CLASSES:,} classes, and this has {width:,}")
        return found

    @property
    def are_classes(self) -> bool:
        return self.coding != "numbers"

    def labels(self, y: Any) -> np.ndarray:
        """Gives each row's class as a number from 0, and raises an `InputError` for a wrong one."""
        if y.shape[1:] != self.shape:
            raise InputError(f"a row's target has the shape {y.shape[1:]}, and not {self.shape}")
        if not self.are_classes:
            return np.zeros(len(y), int)
        labels = y.argmax(1) if self.coding == "one-hot" else y.ravel()
        if (wrong := ~np.isin(labels, np.arange(self.n_classes))).any():
            raise InputError(
                f"the classes are numbered from 0 to {self.n_classes - 1}, "
                f"and a row has {labels[wrong][0]}"
            )
        return labels.astype(int)

    def of_labels(self, labels: np.ndarray) -> np.ndarray:
        """Gives targets in the user's own form. It undoes `labels`, and gives zeros for numbers."""
        if self.coding == "one-hot":
            return np.eye(self.n_classes, dtype=self.dtype)[labels]
        return np.multiply.outer(labels, np.ones(self.shape)).astype(self.dtype)

    def logits(self, outputs: Array) -> Array:
        """Gives one line for each row: a logit for each class, or a regression's outputs."""
        flat = outputs.reshape(len(outputs), -1).astype(jnp.float32)
        return flat * np.array([-0.5, 0.5], np.float32) if self.coding == "binary" else flat


def _sums_to_zero(slopes: np.ndarray) -> bool:
    """A softmax does not change when all its logits do."""
    return bool(np.all(np.abs(slopes.sum(1)) <= 1e-2 * np.abs(slopes).sum(1)) and slopes.any())
