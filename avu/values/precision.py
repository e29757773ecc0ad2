"""Local floating-point settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import jax

# A NumPy array on the host or a JAX array under a transformation.
Array: TypeAlias = Any


@contextmanager
def double_precision() -> Iterator[None]:
    """Compute in float64 with full-precision products, in this thread and block only.

    A KL of 1e-5 is a difference between numbers near 1e4, so float32 would swamp it.
    """
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        yield
