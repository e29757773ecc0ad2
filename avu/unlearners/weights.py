"""Trained weights on disk, with a record of what they were trained for."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from avu.errors import InputError
from avu.network.mlp import as_arrays, from_arrays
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

    def objection(
        self, n_parameters: int, n_rows: int, n_erased: int, any_width: bool = False
    ) -> str | None:
        """Why a request is outside the trained range, if it is. A tenth over is let through."""
        if n_parameters > self.max_parameters and not any_width:
            return f"the network was trained on at most {self.max_parameters} parameters"
        if n_rows < 0.9 * self.min_rows:
            return f"the network was trained on at least {self.min_rows} rows"
        if n_rows < n_parameters:
            return "the network was not trained on more parameters than rows"
        if n_erased > 1.1 * self.max_fraction * n_rows:
            return (
                f"the network was trained to erase at most {self.max_fraction:.0%} of the rows at "
                "once"
            )
        return None


class Weights(NamedTuple):
    unlearner: Amortized
    provenance: Provenance

    def parts(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """A header and arrays, for an archive."""
        network = self.unlearner
        header = {
            "rung": network.rung,
            "marginal": network.marginal,
            "provenance": asdict(self.provenance),
        }
        return header, as_arrays(network.parameters)

    @classmethod
    def from_parts(cls, header: dict[str, Any], arrays: dict[str, Any]) -> "Weights":
        network = Amortized(from_arrays(arrays), header["rung"], header["marginal"])
        return cls(network, Provenance(**header["provenance"]))

    def save(self, path: Path) -> None:
        write_archive(path, _KIND, _VERSION, *self.parts())


def load_weights(path: Path) -> Weights:
    """Read a weights file, or the one in a run folder."""
    path = path / FILE_NAME if path.is_dir() else path
    parts = read_archive(path, _KIND, _VERSION)
    try:
        return Weights.from_parts(*parts)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"the weights file {path} is corrupt; train it again") from error
