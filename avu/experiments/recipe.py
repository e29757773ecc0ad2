"""What every kind of experiment has in common."""

import abc
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from avu.experiments.run_folder import RunFolder
from avu.experiments.tracking import Tracker
from avu.unlearners.base import Unlearner

Config = Mapping[str, Any]
Build = Callable[[Any], Any]
Report = dict[str, Any]


@dataclass
class Recipe(abc.ABC):
    """Building one, and `prepare`, check the input before anything is written."""

    config: Config
    build: Build

    def baselines(self) -> dict[str, Unlearner]:
        nodes = self.config.get("method", {})
        return {name: self.build(node) for name, node in nodes.items() if node}

    def prepare(self, folder: RunFolder) -> None:  # noqa: B027
        """Get ready to train in this folder."""

    def train(self, folder: RunFolder, tracker: Tracker) -> None:  # noqa: B027
        """Train, and save the weights."""

    def restore(self, run: Path) -> None:  # noqa: B027
        """Read the weights of a saved run."""

    @abc.abstractmethod
    def report(self) -> Report: ...
