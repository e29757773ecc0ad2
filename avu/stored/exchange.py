"""Posterior draws to and from NumPyro and ArviZ."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from avu.errors import InputError
from avu.models.densities import log_joint_gradients
from avu.stored.state import Frame
from avu.tables.limits import check_limit
from avu.values.extras import require_extra
from avu.values.precision import Array
from avu.values.rows import Rows

MIN_DRAWS, MAX_DRAWS = 200, 100_000
# How far, in posterior standard deviations, draws may be off centre before they are refused.
_MAX_SHIFT = 0.4


def import_draws(source: Any, frame: Frame, rows: Rows) -> Array:
    """Draws shaped (chain, draw, parameter) in the fit's coordinates. `rows` are arranged."""
    model, names = frame.model, frame.names
    shapes, variables = model.variable_shapes(names), _variables(source, names, frame)
    arrays = {}
    for name, shape in shapes.items():
        if (key := name if name in variables else _legal(name)) not in variables:
            listed = ", ".join(map(str, list(variables)[:12]))
            raise InputError(f"the draws have no variable {name!r}; they have {listed}")
        try:
            array = np.asarray(variables[key], np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(f"the draws of {name!r} are not an array of numbers") from error
        arrays[name] = array = array[None] if array.ndim == len(shape) + 1 else array
        if array.shape != (*next(iter(arrays.values())).shape[:2], *shape) or array.ndim < 2:
            raise InputError(
                f"the draws of {name!r} have shape {array.shape}; each variable needs the same "
                f"chain and draw axes, and this one then the shape {shape}"
            )
    count = int(np.prod(array.shape[:2]))
    check_limit(count, MAX_DRAWS, "draws", "thin them")
    if count < MIN_DRAWS:
        raise InputError(f"there are {count} draws; at least {MIN_DRAWS} are needed")
    matrix, shift = model.reparametrisation(frame.scaling)
    draws = model.flattened(arrays, names) @ matrix.T + shift
    if not np.isfinite(draws).all():
        raise InputError("some draws are NaN, infinite or outside their site's support")
    _require_posterior(frame, rows, draws.reshape(count, -1))
    return draws


def export_draws(frame: Frame, draws: Array) -> Any:
    """An ArviZ `DataTree` with a `posterior` group, in the raw columns' units."""
    from arviz_base import from_dict

    variables = frame.model.named(frame.to_raw(draws), frame.names)
    return from_dict({"posterior": {_legal(name): part for name, part in variables.items()}})


def _legal(name: str) -> str:
    """xarray keeps the slash for its paths, and ArviZ two names for its axes."""
    return f"{name}_" if name in ("chain", "draw") else name.replace("/", "|")


def _variables(source: Any, names: list[str], frame: Frame) -> Mapping[str, Any]:
    if isinstance(source, str | os.PathLike):
        source = _read(Path(source))
    if hasattr(source, "get_samples"):
        return source.get_samples(group_by_chain=True)
    source = getattr(source, "posterior", source)
    if hasattr(source, "data_vars"):
        if not {"chain", "draw"} <= set(source.dims):
            raise InputError("ArviZ data needs a posterior group with chain and draw dimensions")
        return {name: source[name].transpose("chain", "draw", ...) for name in source.data_vars}
    if isinstance(source, Mapping):
        return source
    if frame.program is None and np.shape(source)[-1:] == (len(names),):
        return frame.model.named(np.asarray(source), names)
    raise InputError(
        "draws must be a NumPyro MCMC, ArviZ data, a dictionary of arrays, or a .nc or .npz file"
    )


def _read(path: Path) -> Any:
    import xarray

    try:
        with path.open("rb") as file:
            if file.read(2) == b"PK":
                with np.load(path, allow_pickle=False) as archive:
                    return dict(archive)
        require_extra("netcdf", "h5netcdf", f"reading {path}")
        with xarray.open_datatree(path, engine="h5netcdf") as tree:
            return tree.load()
    except InputError:
        raise
    except FileNotFoundError as error:
        raise InputError(f"there is no file {path}") from error
    except Exception as error:  # a damaged file fails in many ways inside the libraries
        raise InputError(f"{path} is not a readable NetCDF-4 or .npz file of draws") from error


def _require_posterior(frame: Frame, rows: Rows, draws: Array) -> None:
    """Under the right posterior the gradient of the log density has mean zero."""
    sample = draws[:: -(-len(draws) // 1000)]
    slopes = np.asarray(log_joint_gradients(frame.model, frame.prior, rows, sample))
    with np.errstate(all="ignore"):
        shifts = np.nan_to_num(np.abs(slopes.mean(0)) / slopes.std(0), nan=np.inf)
    if shifts.max() > max(_MAX_SHIFT, 8 / np.sqrt(len(sample))):
        raise InputError(
            f"the draws are not from this model's posterior: {frame.names[shifts.argmax()]!r} is "
            f"{shifts.max():.2g} standard deviations off. Check the rows, the prior and standardize"
        )
