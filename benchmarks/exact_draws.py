"""The shipped map of draws against the exact posterior: python -m benchmarks.exact_draws FOLDER

FOLDER holds the suite. Whole tables, standardised, with 10% of the rows erased at random.
"""

import sys
import tempfile
from pathlib import Path

from avu.core.compilation import double_precision
from avu.reports.text import report_text
from avu.research.experiments.amortized import study_of
from avu.research.experiments.exact_draws import exact_report
from avu.research.experiments.launch import composed
from avu.research.experiments.settings import checked
from avu.unlearners.amortized import shipped_draw_map, shipped_weights
from avu.unlearners.draw_map import DrawMap
from benchmarks.tables import suite_tables


@double_precision()
def measure(path: Path) -> str:
    overrides = [
        "experiment=exact_draws",
        f"data.path={path}",
        "data.target=y",
        "run_dir=.",
        "evaluation.cache_dir=null",
    ]
    config = checked(composed(overrides))
    study = study_of(config)
    network = shipped_weights("logistic", "cubic").unlearner
    maps = {
        "avu_affine": DrawMap(skews=False),
        "avu_closed_form": DrawMap(),
        "avu": shipped_draw_map("logistic"),
    }
    return report_text(
        exact_report(study, {name: (network, each) for name, each in maps.items()}, config)
    )


if __name__ == "__main__":
    tables = suite_tables(Path(sys.argv[1]))
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[2:] or ("banknote", "heart_cleveland", "ionosphere"):
            tables[name].to_csv(path := Path(folder) / f"{name}.csv", index=False)
            print(measure(path), end="\n\n", flush=True)
