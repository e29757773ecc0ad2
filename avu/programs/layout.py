"""What is known about a NumPyro function without running it. A model file stores this."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from avu.values.precision import Array
from avu.values.rows import ABSENT, Rows


class Argument(NamedTuple):
    """`start` and `stop` are columns of x with y appended.

    The kinds are `real`, `whole` and `flag` for a numeric column, `level` for the code of a text
    column, `levels` for their number, and `matrix` for several columns.
    """

    name: str
    kind: str
    start: int
    stop: int

    def value(self, cells: Array) -> Any:
        block = cells[:, self.start : self.stop]
        if self.kind == "levels":
            return self.stop - self.start
        if self.kind == "level":
            return (block @ np.arange(float(block.shape[1]))).astype(int)
        if self.kind in ("real", "matrix"):
            block = jnp.where(block == ABSENT, jnp.nan, block)
            return block if self.kind == "matrix" else block[:, 0]
        return block[:, 0].astype(int if self.kind == "whole" else bool)


class Latent(NamedTuple):
    """`shape` is the site's own, and `free_shape` that of its unconstrained value."""

    name: str
    shape: tuple[int, ...]
    free_shape: tuple[int, ...]
    prefix: str

    @property
    def size(self) -> int:
        return math.prod(self.free_shape)

    @property
    def names(self) -> list[str]:
        return [
            self.prefix + self.name + (str(list(index)).replace(" ", "") if index else "")
            for index in np.ndindex(self.free_shape)
        ]


class Layout(NamedTuple):
    """`conditioned` gives data to the observed sites that the function leaves without any.

    `centre` and `curvature` describe a Gaussian near the prior. `derived` are the deterministic
    sites that do not depend on the rows. The ranks are as in `avu.models.automatic`.
    """

    width: int
    arguments: tuple[Argument, ...]
    conditioned: tuple[Argument, ...]
    observed: tuple[str, ...]
    temperature: float
    latents: tuple[Latent, ...] = ()
    derived: tuple[str, ...] = ()
    centre: tuple[float, ...] = ()
    curvature: tuple[float, ...] = ()
    row_rank: int | None = None
    prior_rank: int | None = None
    fingerprint: tuple[float, ...] = ()

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Layout":
        def frozen(value: Any) -> Any:
            return tuple(map(frozen, value)) if isinstance(value, list) else value

        plain = cls(**{name: frozen(value) for name, value in fields.items()})
        return plain._replace(
            arguments=tuple(Argument(*parts) for parts in plain.arguments),
            conditioned=tuple(Argument(*parts) for parts in plain.conditioned),
            latents=tuple(Latent(*parts) for parts in plain.latents),
        )

    def split(self, parameters: Array) -> dict[str, Array]:
        ends = np.cumsum([latent.size for latent in self.latents])
        return {
            latent.name: jnp.asarray(parameters)[end - latent.size : end].reshape(latent.free_shape)
            for latent, end in zip(self.latents, ends, strict=True)
        }

    def made_up_row(self) -> Array:
        """Cells for evaluating the prior, which must not need anyone's row."""
        cells = np.ones((1, self.width))
        for argument in (*self.arguments, *self.conditioned):
            if argument.kind == "whole":
                cells[:, argument.start] = 0.0
            elif argument.kind == "level":
                cells[:, argument.start + 1 : argument.stop] = 0.0
        return jnp.asarray(cells)


def cells_of(rows: Rows) -> Array:
    """x with y appended. A masked row becomes a copy of a real one, so that it gives no NaN."""
    cells, present = jnp.column_stack([rows.x, rows.y]), rows.weight != 0
    return jnp.where(present[:, None], cells, cells[jnp.argmax(present)])
