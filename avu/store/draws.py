"""Draws of a stored model's exact posterior: sampling, importing and exporting them."""

import numbers
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Float

from avu.core.arrays import Array, Vectors
from avu.core.errors import InputError, warn
from avu.core.gaussian import Gaussian
from avu.core.rows import Rows
from avu.core.user_code import require_extra
from avu.learners.nuts import CHAINS, sample_posterior
from avu.learners.starts import slopes_of
from avu.models.model import log_joint_gradients
from avu.statistics.state import Draws, State
from avu.store.preprocessor import Preprocessor
from avu.tables.table import check_limit, if_damaged

# Chosen by hand: fewer draws say little of a tail, and each request rewrites them all.
MIN_DRAWS, MAX_DRAWS = 200, 100_000
# How far, in posterior standard deviations, given draws may be off centre. Chosen by hand.
_MAX_SHIFT = 0.4


class Sampling(NamedTuple):
    """Which draws of the exact posterior a fit should keep. By default it keeps none.

    Attributes:
        per_chain: How many new draws each chain of NUTS takes.
        seed: The seed of NUTS.
        given: The user's own draws, in any form that `import_draws` accepts.
        start: For a fit at the mode, which keeps no draws: the parameters that it starts from.
    """

    per_chain: int = 0
    seed: int = 0
    given: Any = None
    start: Any = None

    @classmethod
    def secret(cls, per_chain: int) -> Self:
        """Asks for so many draws in each chain, with a fresh, secret seed."""
        return cls(per_chain, secrets.randbits(63))

    @classmethod
    def of(cls, learner: str, draws: Any, seed: int | None) -> Self:
        """Checks and reads the arguments of `fit`. Without a seed, it takes a secret one."""
        if learner not in ("variational", "nuts", "mode"):
            raise InputError(f"unknown learner {learner!r}; choose variational, nuts or mode")
        if learner == "mode" and draws is not None:
            raise InputError("learner='mode' keeps a point, and no draws")
        if not (seed is None or isinstance(seed, numbers.Integral) and 0 <= int(seed) < 2**31):
            raise InputError(f"seed must be a whole number from 0 to 2^31, not {seed!r}")
        seed = cls.secret(0).seed if seed is None else int(seed)
        if draws is None:
            return cls(1000 if learner == "nuts" else 0, seed)
        if not isinstance(draws, numbers.Integral):
            return cls(0, seed, draws)
        if not MIN_DRAWS <= int(draws) <= MAX_DRAWS:
            raise InputError(f"draws must be from {MIN_DRAWS} to {MAX_DRAWS:,}, not {draws}")
        return cls(-(-int(draws) // CHAINS), seed)


def exact_draws(
    prep: Preprocessor, rows: Rows, guide: Gaussian, per_chain: int, seed: int
) -> Draws:
    """Samples the exact posterior with NUTS, and warns if the chains show a problem.

    Args:
        prep: Supplies the model and its prior.
        rows: The rows, in the fit's coordinates.
        guide: A Gaussian close to the posterior, which preconditions the sampler.
        per_chain, seed: As in `Sampling`.

    Returns:
        The draws, shaped (chain, draw, parameter).
    """
    chains = sample_posterior(prep.model, prep.prior, rows, guide, per_chain, seed)
    if chains.problem:
        remedy = "take more draws, or write a hierarchical model in its non-centred form"
        warn(f"{chains.problem}; {remedy}")
    return np.asarray(chains.draws)


def moments_of(draws: Draws) -> tuple[np.ndarray, np.ndarray]:
    """Gives the mean and covariance of the draws, pooled over their chains."""
    flat = draws.reshape(-1, draws.shape[-1])
    return flat.mean(0), np.atleast_2d(np.cov(flat, rowvar=False))


def gaussian_like(draws: Draws) -> Gaussian:
    """Gives the Gaussian with the mean and covariance of the draws."""
    mean, covariance = moments_of(draws)
    return Gaussian(mean, np.linalg.inv(covariance))


def gaussian_of(state: State) -> Gaussian:
    """Gives a state's Gaussian, or the one with the moments of its draws if it has any."""
    return state.posterior if state.draws is None else gaussian_like(state.draws)


def draws_per_chain(state: State) -> int:
    """Gives the length of the chains with which NUTS takes as many draws as a state holds."""
    return 0 if state.draws is None else state.draws[..., 0].size // CHAINS


def import_draws(source: Any, prep: Preprocessor, rows: Rows) -> Draws:
    """Reads a user's draws, and checks that they come from this model's posterior.

    Args:
        source: A NumPyro MCMC, ArviZ data, a dict of arrays, or a .nc or .npz file. For a model
            that is not a NumPyro function, it may also be an array whose last axis is the
            parameter.
        prep: Supplies the model, its prior and its coordinates.
        rows: The fitted rows, in the fit's coordinates.

    Returns:
        The draws in the fit's coordinates, shaped (chain, draw, parameter).

    Raises:
        InputError: If a variable is missing or misshapen, the draws are too few, too many or not
            finite, or they are not centred on the posterior.
    """
    model, names, program = prep.model, prep.names, prep.program
    shapes = program.variable_shapes() if program else dict.fromkeys(names, ())
    variables = _variables(source, prep)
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
    matrix, shift = model.reparametrisation(prep.scaling)
    flat = program.flattened(arrays) if program else np.stack(list(arrays.values()), axis=-1)
    draws = np.asarray(flat @ matrix.T + shift)
    if not np.isfinite(draws).all():
        raise InputError("some draws are NaN, infinite or outside their site's support")
    _require_posterior(prep, rows, draws.reshape(count, -1))
    return draws


def export_draws(prep: Preprocessor, draws: Draws) -> Any:
    """Converts draws in the fit's coordinates to ArviZ data, in the raw columns' units."""
    from arviz_base import from_dict  # slow to import

    variables = _named(prep, prep.to_raw(draws))
    dims, coords = _labelled(prep, variables)
    posterior = {_legal(name): part for name, part in variables.items()}
    return from_dict({"posterior": posterior}, dims=dims, coords=coords)


def _labelled(prep: Preprocessor, variables: Mapping[str, Array]) -> tuple[Any, Any]:
    """Names a variable's axis after the column whose levels it runs along, if only one fits."""
    if not prep.program:
        return None, None
    layout, schema = prep.program.layout, prep.schema
    indexing = {part.start for part in layout.arguments if part.kind in ("code", "level")}
    labels: dict[str, Any] = {}
    for name, (start, _) in schema.spans.items():
        if start in indexing:
            labels[name] = [level.strip() for level in schema.features[name] or []]
        elif layout.grouping[:1] == (start,):
            labels[name] = layout.grouping[1] + np.arange(len(layout.own))
    labels = {f"{name}_" if name in variables else _legal(name): v for name, v in labels.items()}
    dims = {}
    for name, values in variables.items():
        shape = values.shape[2:]
        fits = [[key for key, part in labels.items() if len(part) == size] for size in shape]
        dims[_legal(name)] = [
            keys[0] if len(keys) == shape.count(size) == 1 else f"{_legal(name)}_dim_{axis}"
            for axis, (size, keys) in enumerate(zip(shape, fits, strict=True))
        ]
    return dims, labels


def _named(prep: Preprocessor, draws: Float[np.ndarray, "*stack d"]) -> Mapping[str, Array]:
    """Splits draws, whose last axis is the parameter, into variables that a user would know."""
    if prep.program:
        return prep.program.named(draws)
    return dict(zip(prep.names, np.moveaxis(draws, -1, 0), strict=True))


def _legal(name: str) -> str:
    """Avoids the slash, which xarray keeps for paths, and ArviZ's names for its two axes."""
    return f"{name}_" if name in ("chain", "draw") else name.replace("/", "|")


def _variables(source: Any, prep: Preprocessor) -> Mapping[str, Any]:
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
    if prep.program is None and np.shape(source)[-1:] == (len(prep.names),):
        return _named(prep, np.asarray(source))
    raise InputError(
        "draws must be a NumPyro MCMC, ArviZ data, a dictionary of arrays, or a .nc or .npz file"
    )


def _read(path: Path) -> Any:
    import xarray  # slow to import

    with if_damaged(f"{path} is not a readable NetCDF-4 or .npz file of draws"):
        if not path.exists():
            raise InputError(f"there is no file {path}")
        with path.open("rb") as file:
            if file.read(2) == b"PK":
                with np.load(path, allow_pickle=False) as archive:
                    return dict(archive)
        require_extra("netcdf", "h5netcdf", f"reading {path}")
        with xarray.open_datatree(path, engine="h5netcdf") as tree:
            return tree.load()


def _require_posterior(prep: Preprocessor, rows: Rows, draws: Vectors) -> None:
    """Refuses draws at which the gradient of the log density does not average to zero.

    Under the posterior, E[grad log p(W, D)] = 0. For each parameter, the gradient's mean over up to
    1,000 draws is compared with its standard deviation.
    """
    sample = draws[:: -(-len(draws) // 1000)]
    if prep.program:  # the fit needs this program anyway
        slopes = slopes_of(prep.program, rows)(sample)[1]
    else:
        slopes = np.asarray(log_joint_gradients(prep.model, prep.prior, rows, sample))
    with np.errstate(all="ignore"):
        shifts = np.nan_to_num(np.abs(slopes.mean(0)) / slopes.std(0), nan=np.inf)
    if shifts.max() > max(_MAX_SHIFT, 8 / np.sqrt(len(sample))):
        raise InputError(
            f"the draws are not from this model's posterior: {prep.names[shifts.argmax()]!r} is "
            f"{shifts.max():.2g} standard deviations off. Check the rows, the prior and standardize"
        )
