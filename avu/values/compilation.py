"""`jax.jit`, with the CPU compiler tuned for many small matrices."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import jax

# Together these halve both the compile time and the run time of a training step.
_CPU_OPTIONS: dict[str, Any] = {
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_cpu_use_fusion_emitters": False,
}
# Two threads that differentiate the same library function at once can corrupt its shared trace.
_TRACING = threading.RLock()


def compiled(*static_argnums: int) -> Callable[[Callable[..., Any]], Any]:
    """Decorate an entry point. Traced code must call the plain function, `__wrapped__`."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def trace(*arguments: Any) -> Any:
            with _TRACING:
                return function(*arguments)

        @functools.cache
        def jitted() -> Callable[..., Any]:
            return jax.jit(trace, static_argnums=static_argnums, compiler_options=_options())

        return functools.wraps(function)(lambda *arguments: jitted()(*arguments))

    return decorate


@functools.cache
def _options() -> dict[str, Any]:
    """Those of the options that this release of XLA knows."""
    known = {}
    for name, value in _CPU_OPTIONS.items():
        try:
            jax.jit(lambda: None).lower().compile({name: value})
        except jax.errors.JaxRuntimeError:
            continue
        known[name] = value
    return known
