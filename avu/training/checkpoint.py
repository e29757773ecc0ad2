"""The state of an unfinished run."""

from pathlib import Path

import jax
import numpy as np

from avu.errors import ConvergenceError, InputError
from avu.training.optimiser import TrainState
from avu.values.archive import read_archive, write_archive

_KIND, _VERSION = "checkpoint", 1


def save_checkpoint(path: Path, state: TrainState, fingerprint: str) -> None:
    leaves = jax.tree.leaves(jax.device_get(state))
    if not all(np.isfinite(leaf).all() for leaf in leaves):
        raise ConvergenceError("training reached non-finite weights; lower training.learning_rate")
    arrays = {str(i): leaf for i, leaf in enumerate(leaves)}
    write_archive(path, _KIND, _VERSION, {"fingerprint": fingerprint}, arrays)


def load_checkpoint(path: Path, like: TrainState, fingerprint: str) -> TrainState:
    """Resume only a run with the same settings, so that its numbers match an unbroken run's."""
    header, arrays = read_archive(path, _KIND, _VERSION)
    if header.get("fingerprint") != fingerprint:
        raise InputError(f"{path} is from a run with other settings; choose another run_dir")
    expected, structure = jax.tree.flatten(like)
    leaves = [arrays.get(str(i)) for i in range(len(expected))]
    for leaf, template in zip(leaves, expected, strict=True):
        if leaf is None or leaf.shape != template.shape or not np.isfinite(leaf).all():
            raise InputError(f"the checkpoint file {path} is corrupt; delete it to train afresh")
    return jax.tree.unflatten(structure, leaves)
