"""Trained weights on disk, with a record of what they were trained for."""

from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from avu.errors import InputError
from avu.unlearners.amortized import Amortized
from avu.values.archive import read_archive, write_archive

# The version also fixes the meaning of the network's inputs and outputs.
_KIND, _VERSION = "weights", 1
FILE_NAME = "weights.npz"


@dataclass(frozen=True)
class Provenance:
    """The likelihood, the learner and the range of tasks that a network was trained on."""

    model: str
    learner: str
    simulated: bool
    max_parameters: int
    min_rows: int
    max_fraction: float


def save_weights(path: Path, unlearner: Amortized, provenance: Provenance) -> None:
    header = {
        "rung": unlearner.rung,
        "marginal": unlearner.marginal,
        "provenance": asdict(provenance),
    }
    write_archive(path, _KIND, _VERSION, header, flatten_dict(unlearner.parameters, sep="/"))


def load_weights(path: Path) -> tuple[Amortized, Provenance]:
    """Read a weights file, or the one in a run folder."""
    path = path / FILE_NAME if path.is_dir() else path
    header, arrays = read_archive(path, _KIND, _VERSION)
    try:
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise ValueError("weights are not finite")
        unlearner = Amortized(unflatten_dict(arrays, sep="/"), header["rung"], header["marginal"])
        return unlearner, Provenance(**header["provenance"])
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"the weights file {path} is corrupt; train it again") from error
