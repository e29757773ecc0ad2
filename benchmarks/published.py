"""avu beside published values: python -m benchmarks.published FOLDER

FOLDER holds eight_schools.csv, kidiq.csv, wells.csv, lakehuron.csv and roaches.csv.
"""

import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import arviz_stats
import numpy as np
import pandas as pd
from tabulate import tabulate

import avu
from benchmarks import models
from benchmarks.brute_force import ROACH_OPTIONS, roach_evidence, roaches

Line = tuple[str, float, float, str]
# posteriordb's reference draws: means and standard deviations.
_POSTERIORS = {
    "eight_schools": ("y", {"mu": (4.41, 3.31), "tau": (3.60, 3.20)}),
    "kidiq": (
        "kid_score",
        {"beta[0]": (25.92, 5.97), "beta[1]": (0.609, 0.059), "sigma": (18.28, 0.62)},
    ),
}


def posteriors(folder: Path) -> Iterator[Line]:
    for name, (target, reference) in _POSTERIORS.items():
        model = avu.fit(folder / f"{name}.csv", target, model=getattr(models, name), draws=10_000)
        summary = arviz_stats.summary(model.to_arviz(), round_to="none")
        for parameter, values in reference.items():
            for column, value in zip(("mean", "sd"), values, strict=True):
                row = summary.loc[parameter]
                yield (
                    f"{name} {parameter} {column}",
                    value,
                    row[column],
                    f"mcse {row[f'mcse_{column}']:.2g}",
                )


def cross_validations(folder: Path) -> Iterator[Line]:
    """The references are from the vignettes of R's loo, but for the quadrature."""

    def line(name: str, reference: float, result: avu.CrossValidation) -> Line:
        return name, reference, result.elpd, f"{result.n_refits} refits, {result.n_failed} failed"

    wells = pd.read_csv(folder / "wells.csv")
    options = {"features": ["dist100", "arsenic"], "standardize": False}
    yield line("wells", -1968.5, avu.cross_validate(wells, "switch", **options))
    logged = wells.assign(arsenic=np.log(wells.arsenic))
    yield line("wells, log arsenic", -1952.3, avu.cross_validate(logged, "switch", **options))
    schools = avu.cross_validate(folder / "eight_schools.csv", "y", model=models.eight_schools)
    yield line("eight schools", -30.8, schools)

    lake = pd.read_csv(folder / "lakehuron.csv")
    lagged = lake.assign(**{f"lag{k}": lake.level.shift(k) for k in range(1, 5)})
    result = avu.cross_validate(
        lagged, "level", model=models.lake_huron, time="year", missing="keep"
    )
    yield line("Lake Huron, one step ahead", -92.3, result)
    result = avu.cross_validate(lake, "level", model="ar4", prior_scale=0.5, time="year")
    yield line("the same by ar4, with prior_scale 0.5 throughout", -92.3, result)

    table = roaches(folder)
    yield line("roaches", -5478.97, avu.cross_validate(table, "y", **ROACH_OPTIONS))
    parts = np.random.default_rng(0).permutation(len(table)) % 10
    result = avu.cross_validate(table.assign(part=parts), "y", folds="part", **ROACH_OPTIONS)
    truth = [
        roach_evidence(table) - roach_evidence(table[parts != part])
        for part in result.pointwise.index
    ]
    name = (
        f"roaches, 10-fold by quadrature (worst fold {np.abs(result.pointwise - truth).max():.3f})"
    )
    yield line(name, sum(truth), result)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "there is no ID")
    data = Path(sys.argv[1])
    lines = [*posteriors(data), *cross_validations(data)]
    print(tabulate(lines, ("", "reference", "avu", ""), floatfmt=".6g"))
