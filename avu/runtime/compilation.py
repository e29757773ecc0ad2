"""How avu runs JAX: in which precision, and compiled with which options."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
from jax.extend.core import take_current_trace


@contextmanager
def double_precision() -> Iterator[None]:
    """Compute in float64 with full-precision products, in this thread and block only.

    A KL of 1e-5 is a difference between numbers near 1e4, so float32 would swamp it.
    """
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        yield


# Together these halve both the compile time and the run time of a training step.
_CPU_OPTIONS: dict[str, Any] = {
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_cpu_use_fusion_emitters": False,
    # Handing a small product to another thread takes longer than the product.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}
# Two threads that differentiate the same library function at once can corrupt its shared trace.
_TRACING = threading.RLock()


def tracing() -> bool:
    """Whether the caller runs under `jit`, `vmap`, `grad` or another transformation."""
    with take_current_trace() as trace:
        return type(trace).__name__ != "EvalTrace"


def compiled(*static_argnums: int) -> Callable[[Callable[..., Any]], Any]:
    """Like `jax.jit`. It adds compiler options to an outermost call, where JAX allows them."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def trace(*arguments: Any) -> Any:
            with _TRACING:
                return function(*arguments)

        @functools.cache
        def jitted(nested: bool) -> Callable[..., Any]:
            options = None if nested else _options()
            return jax.jit(trace, static_argnums=static_argnums, compiler_options=options)

        return functools.wraps(function)(lambda *arguments: jitted(tracing())(*arguments))

    return decorate


@functools.cache
def _options() -> dict[str, Any]:
    """Those of the options that this release of XLA knows."""

    def accepted(options: dict[str, Any]) -> bool:
        try:
            jax.jit(lambda: None).lower().compile(options)
        except jax.errors.JaxRuntimeError:
            return False
        return True

    if accepted(_CPU_OPTIONS):
        return _CPU_OPTIONS
    return {name: value for name, value in _CPU_OPTIONS.items() if accepted({name: value})}
