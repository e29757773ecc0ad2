"""Recognises a NumPyro function by what it computes on synthetic rows, which are nobody's."""

import jax
import jax.numpy as jnp
import numpy as np

from avu.core.arrays import Array, PerRow, Scalar, Vector
from avu.core.compilation import compiled
from avu.core.errors import InputError, warn
from avu.core.rows import ABSENT
from avu.models.numpyro_program import Program, nearby
from avu.models.numpyro_tracing import Cells, Layout, floats_of

# In a fingerprint: the prior, the likelihood and its declared parameters, at two made-up rows.
_N_VALUES = 6
# Files depend on these: the sums that are stored, and the most rows and cells behind each.
_N_SUMS, _ROWS, _CELLS = 32, 1024, 2**14
# How far a sum may move, as it does when a constant is held in float32. Chosen by hand.
_SLACK = 2e-4


def require_same_function(model: Program) -> None:
    """Checks that a loaded model has been given the function with which it was fitted.

    Its densities on synthetic rows are compared with those that were recorded at the fit.

    Raises:
        InputError: If they differ, or the function does not run with the model's sites.
    """
    try:
        found, recorded = np.nan_to_num(fingerprint_of(model)), model.layout.fingerprint
        responses = responses_of(model) if model.layout.responses else ()
    except Exception as error:  # the user's own code can raise anything
        raise InputError(f"the function does not fit this model's sites: {error}") from error
    alike = np.allclose(found[:_N_VALUES], recorded[:_N_VALUES], rtol=1e-6, atol=1e-9)
    if not (alike and np.allclose(responses, model.layout.responses, rtol=0, atol=_SLACK)):
        raise InputError(
            "the function gives other densities than the one that was fitted; "
            "name the original, or fit again"
        )
    # Without a rank, a fit integrates over every direction, and so can miss none.
    if model.layout.row_rank and found[len(recorded) :].any():
        warn(
            "this posterior may be wrong: a distribution keeps a parameter outside its "
            "arg_constraints, and the avu that fitted it did not see those. Fit a new model"
        )


@compiled(0)
def fingerprint_of(model: Program) -> Vector:
    """Sums the prior, the likelihood and the distributions' parameters at two synthetic rows.

    Model files store the result. If the likelihood reads traced values that its distributions do
    not declare, a last entry says whether those depend on the parameters. A file from a release
    that did not look for them lacks that entry.
    """
    values = []
    for seed in (2, 3):
        row = model.layout.synthetic_row()
        for part in model.layout.arguments:
            if part.kind in ("real", "matrix") and part.stop < model.layout.width and seed == 3:
                row = row.at[:, part.start : part.stop].add(1 + np.arange(part.start, part.stop))
        point = 30 * nearby(np.zeros(model.size), seed)
        trace = model.trace(point, row)
        values += [trace.prior_terms(), trace.log_likelihood(), floats_of(trace.declared())]
    if trace.undeclared():
        slopes = jax.jacfwd(lambda at: floats_of(model.trace(at, row).undeclared()))(point)
        values.append(slopes.any())
    return jnp.stack([jnp.sum(value) for value in values])


def responses_of(model: Program) -> Vector:
    """Summarises the inputs of the observed sites over thousands of synthetic rows.

    Model files store the result. The fingerprint's two rows cannot see a threshold, a knot or a
    table of constants, so these rows range over the codes, and have values on every scale.
    """
    rng, layout = np.random.RandomState(0), model.ungrouped.layout  # this generator is frozen
    point = 0.3 * rng.standard_normal(model.size)
    size = int(np.clip(_CELLS // layout.width, 1, _ROWS))
    blocks = (_made_up_rows(layout, size, rng) for _ in range(_N_SUMS))
    each = np.array([_responses(model.ungrouped, point, cells) for cells in blocks])
    return (each * rng.choice([-1.0, 1.0], each.shape)).sum(1).round(6)


def _made_up_rows(layout: Layout, count: int, rng: np.random.RandomState) -> Cells:
    """Draws synthetic rows. A huge value hides the others in its row, so most have only a few."""
    shape = count, layout.width
    signed = rng.choice([-1.0, 1.0, 1.0, 1.0], shape) * 10 ** rng.uniform(-3, 7, shape)
    small, years = rng.uniform(-16, 128, shape), rng.uniform(1900, 2100, shape)
    kinds = [signed, signed, signed.round(), small, small.round(), years.round()]
    varied = np.choose(rng.randint(len(kinds), size=shape), kinds)
    share = layout.width ** -rng.uniform(size=(count, 1))
    cells = np.where(rng.uniform(size=shape) < share, varied, 1.5 * rng.standard_normal(shape))
    cells[rng.uniform(size=shape) < 0.01 * share] = ABSENT
    for part in layout.inputs:
        if part.kind == "level":
            cells[:, part.start : part.stop] = np.eye(part.size)[rng.randint(part.size, size=count)]
        elif part.kind in ("code", "flag", "whole"):
            first, n_codes = layout.spans.get(part.start, (0, 2 if part.kind == "flag" else 128))
            cells[:, part.start] = first + rng.randint(n_codes, size=count)
    return cells


@compiled(0)
def _responses(model: Program, point: Vector, cells: Cells) -> PerRow:
    def of(row: Array) -> Scalar:
        trace = model.trace(point, row[None])
        read = trace.declared() + trace.undeclared()
        parts = [part.astype(float) for part in read if isinstance(part, jax.core.Tracer)]
        return jnp.arcsinh(jnp.nan_to_num(floats_of(parts), posinf=0.0, neginf=0.0)).sum()

    return jax.vmap(of)(cells)
