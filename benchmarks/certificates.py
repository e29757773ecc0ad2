"""How tight the certificates are on real tables, with the shipped weights and 10% erased."""

import argparse
from pathlib import Path

import numpy as np

from avu.certificates.pac_bayes import RiskBounds
from avu.certificates.rerun import kl_from_gradient, kl_to_refit
from avu.core.compilation import double_precision
from avu.models.glm import Logistic
from avu.research.experiments.amortized import study_of
from avu.research.experiments.launch import composed
from avu.research.experiments.settings import checked
from avu.unlearners.amortized import shipped_weights
from avu.unlearners.gaussian import Cubic, Newton


@double_precision()
def measure(overrides: list[str]) -> None:
    config, model = checked(composed([*overrides, "evaluation.cache_dir=null"])), Logistic()
    study = study_of(config)
    network, rng = shipped_weights("logistic", "cubic").unlearner, np.random.default_rng(0)
    risks, ratios = [], []
    for seed, kind in enumerate(["uniform", "class", "region"] * 20):
        (case,) = study.cases(rng, [kind], study.request_size)
        for method in (Newton(), Cubic(), network):
            q = method.unlearn(model, study.state, *case.requests)[1].posterior
            if (truth := kl_to_refit("", q, case.retraining).value) < 0.1:
                ratios.append(
                    [kl_from_gradient("", q, case.retraining, k).value / truth for k in (1, 8)]
                )
        if kind == "uniform":
            bounds = RiskBounds(case.retraining, study.scaling, True, 1.0, 0, 0.95, seed)
            risks.append(
                [bound.value for bound in (*bounds.learnt("", q), bounds.data_free("", q))]
            )
    print(f"{study.dataset.name}, {len(study.rows.y)} rows: lowest, median and highest")
    names = ("learnt prior", "its hold-out", "data-free prior", "one pass / KL", "8 passes / KL")
    for name, values in zip(names, [*np.transpose(risks), *np.transpose(ratios)], strict=True):
        print(f"  {name:16}", np.quantile(values, [0, 0.5, 1]).round(3), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", type=Path, help="the suite's folder, to add banknote")
    tables = [["data=breast_cancer"]]
    if suite := parser.parse_args().suite:
        tables.append([f"data.path={suite / 'banknote.csv'}", "data.target=class"])
    for table in tables:
        for share in (0, 0.2):
            measure([*table, f"data.test_fraction={share}"])


if __name__ == "__main__":
    main()
