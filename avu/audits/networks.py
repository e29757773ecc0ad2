"""The membership attack's laboratory, for networks."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from avu.neural.classifier import Classifier
from avu.neural.readouts import draws_of
from avu.neural.scrubs import Scrub
from avu.neural.trials import Bench, new_seeds
from avu.values.precision import Array
from avu.values.rows import Rows


@dataclass(frozen=True)
class NetworkLaboratory:
    """Every run has a fresh seed, which the attacker does not know."""

    bench: Bench
    rows: Rows
    methods: Mapping[str, tuple[Scrub, dict[str, float]]]
    rng: np.random.Generator

    @property
    def model(self) -> Classifier:
        return self.bench.learner.model

    @property
    def n_rows(self) -> int:
        return len(self.rows.y)

    def centre(self, rows: Rows) -> Array:
        return self.bench.ensemble(rows, new_seeds(self.rng, 1))[0]

    def releases(self, rows: Rows, erased: Array, rng: np.random.Generator) -> dict[str, Array]:
        trial, seed = (
            self.bench.trial("mislabelled", rows, erased, new_seeds(rng, 1)),
            rng.integers(2**31),
        )
        released = {
            name: np.asarray(
                draws_of(self.model, 1, trial.scrubbed(self.bench.learner, *method), seed)
            )[0]
            for name, method in self.methods.items()
        }
        return {**released, "retrain": trial.retrained[0]}
