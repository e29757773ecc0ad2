"""Copy trained networks into the package, in half precision: python -m benchmarks.ship RUN..."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from avu.core.archive import SHIPPED
from avu.core.arrays import cast
from avu.research.experiments.run_folder import RunFolder
from avu.unlearners.amortized import load_weights
from avu.unlearners.flow.network import FlowNetwork

for run in sys.argv[1:]:
    if not (folder := RunFolder(Path(run))).weights.exists():  # it trained the flow alone
        tasks = folder.read_config()["tasks"]
        if tasks["reference"] or tasks["_target_"] != "simulator":
            sys.exit(f"{run} was not trained on the simulator's tables, so it cannot be shipped")
        cast(FlowNetwork.load(folder.flow), np.float16).save(SHIPPED / folder.flow.name)
        continue
    weights = load_weights(Path(run))
    network, provenance = weights
    if not provenance.simulated:
        sys.exit(f"{run} was trained on real rows, so it cannot be shipped")
    halved = replace(network, parameters=cast(network.parameters, np.float16))
    weights._replace(unlearner=halved).save(SHIPPED / f"{provenance.model}-{network.rung}.npz")
