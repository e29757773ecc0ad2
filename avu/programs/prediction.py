"""What a NumPyro model predicts for new rows."""

import jax
import jax.numpy as jnp
import numpy as np

from avu.errors import InputError
from avu.programs import tracing
from avu.programs.layout import cells_of
from avu.programs.model import Program
from avu.values.compilation import compiled
from avu.values.precision import Array
from avu.values.rows import Rows

_PIECE = 512


def predict_sites(model: Program, draws: Array, rows: Rows, level: float) -> dict[str, Array]:
    """For each observed site, its mean with an interval, and an interval for a new outcome."""
    tails, pieces = [(1 - level) / 2, (1 + level) / 2], []
    for start in range(0, max(1, len(rows.y)), _PIECE):
        piece = rows.take(slice(start, start + _PIECE))
        try:
            sites = jax.device_get(_means_and_outcomes(model, piece.padded(), draws))
        except (NotImplementedError, TypeError) as error:
            raise InputError(
                "predict needs observed sites that can be sampled, with one value for each row"
            ) from error
        columns: dict[str, Array] = {}
        for site, (means, outcomes) in sites.items():
            parts = [
                means.mean(0),
                *np.quantile(means, tails, axis=0),
                *np.quantile(outcomes, tails, axis=0, method="inverted_cdf"),
            ]
            prefix = f"{site}:" if len(sites) > 1 else ""
            names = ("mean", "lower", "upper", "outcome_lower", "outcome_upper")
            columns |= {
                prefix + name: part[: len(piece.y)] for name, part in zip(names, parts, strict=True)
            }
        pieces.append(columns)
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}


@compiled(0)
def _means_and_outcomes(model: Program, rows: Rows, draws: Array) -> dict[str, tuple[Array, Array]]:
    cells = cells_of(rows)

    def of(draw: Array, key: Array) -> dict[str, tuple[Array, Array]]:
        trace = model.trace(draw)
        values = {name: trace.sites[name]["value"] for name in trace.free}
        sites = tracing.simulate(model.code, model.layout, cells, key, values)
        return {
            name: tuple(
                jnp.reshape(part, len(cells)).astype(float)
                for part in (sites[name]["fn"].mean, sites[name]["value"])
            )
            for name in model.layout.observed
        }

    return jax.vmap(of)(draws, jax.random.split(jax.random.key(0), len(draws)))
