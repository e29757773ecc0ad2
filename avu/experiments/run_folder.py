"""The files that a job leaves behind."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from avu.errors import InputError
from avu.reports.strict_json import dumps
from avu.unlearners.weights import FILE_NAME

_VERSION = 1


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint.npz"

    @property
    def weights(self) -> Path:
        return self.path / FILE_NAME

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def report(self) -> Path:
        return self.path / "report.json"

    @property
    def page(self) -> Path:
        return self.path / "report.html"

    @property
    def failure(self) -> Path:
        return self.path / "failure.txt"

    def begin(self, config: Mapping[str, Any], overrides: list[str]) -> None:
        """Record the settings, and clear any outcome that came from other ones."""
        self.path.mkdir(parents=True, exist_ok=True)
        for outcome in (self.report, self.page, self.failure):
            outcome.unlink(missing_ok=True)
        record = {**config, "format_version": _VERSION, "overrides": overrides}
        self.config.write_text(yaml.safe_dump(record, sort_keys=False), encoding="utf-8")

    def read_config(self) -> dict[str, Any]:
        try:
            config = yaml.safe_load(self.config.read_text(encoding="utf-8"))
            newer = config["format_version"] > _VERSION
        except FileNotFoundError as error:
            raise InputError(f"{self.path} is not a run folder: it has no config.yaml") from error
        except (yaml.YAMLError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{self.config} is corrupt; restore it") from error
        if newer:
            raise InputError(f"{self.path} was written by a newer avu; upgrade avu")
        return config

    def append_metrics(self, metrics: Mapping[str, float]) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(dumps(metrics, indent=None) + "\n")

    def rewind_metrics(self, step: int) -> None:
        """Drop the lines that a killed run wrote after its last checkpoint."""
        lines = (
            self.metrics.read_text(encoding="utf-8").splitlines(True)
            if self.metrics.exists()
            else []
        )
        kept = [line for line in lines if line.endswith("}\n") and json.loads(line)["step"] <= step]
        self.metrics.write_text("".join(kept), encoding="utf-8")
