"""Copy trained networks into the package, in half precision: python -m benchmarks.ship RUN..."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from avu.core.archive import SHIPPED
from avu.core.arrays import cast
from avu.unlearners.amortized import load_weights

for run in sys.argv[1:]:
    weights = load_weights(Path(run))
    network, provenance = weights
    if not provenance.simulated:
        sys.exit(f"{run} was trained on real rows, so it cannot be shipped")
    halved = replace(network, parameters=cast(network.parameters, np.float16))
    weights._replace(unlearner=halved).save(SHIPPED / f"{provenance.model}-{network.rung}.npz")
