"""The shipped flow against the exact posterior: python -m benchmarks.flow FOLDER [PART ...]

FOLDER holds the suite. Each request erases a tenth of a whole table's rows, at random. The parts
are accuracy, families, intervals, draws and speed. Time nothing while other work runs.
"""

import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from numpyro.diagnostics import effective_sample_size
from numpyro.infer.hmc import hmc
from scipy.stats import gmean, norm

import avu
from avu import functional as F
from avu.certificates.certificate import Retraining
from avu.core.averages import log_of_mean
from avu.core.compilation import double_precision
from avu.core.progress import progress_bar
from avu.learners.nuts import sample_posterior
from avu.models.model import log_joints
from avu.reports.text import cell_texts, text_table
from avu.research.config import Config
from avu.research.evaluation.evaluator import build_report
from avu.research.evaluation.outcomes import final_state
from avu.research.evaluation.study import Study
from avu.research.experiments.amortized import study_of
from avu.research.experiments.launch import composed
from avu.research.experiments.settings import checked
from avu.unlearners.flow.network import FlowNetwork, shipped_flow, stretched
from avu.unlearners.policy import Policy
from benchmarks.reconstruction import without_noise
from benchmarks.tables import suite_tables, trained_families, unseen_families

Table = Iterator[dict[str, Any]]
_FAMILIES = "poisson", "softmax", "gamma", "ordinal"


def studied(
    frame: pd.DataFrame, target: str = "y", model: str = "logistic"
) -> tuple[Study, Config]:
    with tempfile.TemporaryDirectory() as folder:
        frame.rename(columns={target: "y"}).to_csv(path := Path(folder) / "table.csv", index=False)
        overrides = [
            *("experiment=exact_draws", f"model={model}", f"data.path={path}", "data.target=y"),
            *("requests.count=3", "evaluation.nuts_requests=1", "evaluation.exact_draws=100000"),
            *("evaluation.cache_dir=null", "evaluation.nuts_draws=1000"),
        ]
        config = checked(composed(overrides))
        return study_of(config), config


def compared(name: str, study: Study, config: Config) -> dict[str, Any]:
    rows = build_report(study, {"avu": Policy()}, config, shipped_flow())["methods"]
    own, gaussian, untrained = rows["avu"], rows["retrain"], rows["untrained_flow"]
    return {
        "table": name,
        "Gaussian": gaussian["kl_to_exact"],
        "untrained": untrained["kl_to_exact"],
        "flow": own["kl_to_exact"],
        "refit and flow": rows["refit_flow"]["kl_to_exact"],
        "below Gaussian": gaussian["kl_to_exact"] / own["kl_to_exact"],
        "below untrained": untrained["kl_to_exact"] / own["kl_to_exact"],
        "upper: Gaussian": gaussian["kl_upper_median"],
        "its error": gaussian["kl_standard_error"],
        "upper: flow": own["kl_upper_median"],
        "and its error": own["kl_standard_error"],
    }


def accuracy(folder: Path) -> Table:
    for name, frame in suite_tables(folder).items():
        yield compared(name, *studied(frame))


def families(folder: Path) -> Table:
    for name, case in (trained_families(folder) | unseen_families(folder)).items():
        if case.model in _FAMILIES:
            yield compared(name, *studied(case.frame, case.target, case.model))


def intervals(folder: Path) -> Table:
    """The mean error of the ends, in posterior standard deviations, against 100,000 NUTS draws."""
    frame = suite_tables(folder)["ionosphere"].reset_index(names="id")
    model = avu.fit(frame, "y", "id")
    for seed in range(3):
        erased = frame.sample(len(frame) // 10, random_state=seed)
        rest, served = frame.drop(erased.index), model.copy()
        truth = avu.fit(rest, "y", "id", learner="nuts", draws=100_000, seed=seed).summary()
        served.forget(erased)
        with without_noise():  # as in avu.functional
            (unmasked := model.copy()).forget(erased)
        refit = avu.fit(rest, "y", "id")
        reach = norm.ppf([[0.025], [0.975]]) * refit.posterior.covariance.diagonal() ** 0.5
        ends = {
            "Gaussian refit": (refit.posterior.mean + reach).T,
            "unlearn, flow": unmasked.summary()[["lower", "upper"]].to_numpy(),
            "forget, summary": served.summary()[["lower", "upper"]].to_numpy(),
            "refit, summary": refit.summary()[["lower", "upper"]].to_numpy(),
        }
        wanted, sd = truth[["lower", "upper"]].to_numpy(), truth[["sd"]].to_numpy()
        errors = {name: float(np.mean(np.abs(found - wanted) / sd)) for name, found in ends.items()}
        yield {"request": str(seed), **errors}


def draws(folder: Path) -> Table:
    """The bracket's lower end for moved draws, whose density is the old posterior's over det f'."""
    for name in ("banknote", "heart_cleveland", "australian", "ionosphere"):
        study, _ = studied(suite_tables(folder)[name])
        model, _, prior, rows, fit = study.full
        exact = np.concatenate(sample_posterior(model, prior, rows, fit.posterior, 2000, 0).draws)
        found: dict[str, list[float]] = {"affine": [], "closed form": [], "flow": []}
        for case in study.cases(np.random.default_rng(0), ["uniform"] * 5, study.request_size):
            new = final_state(study, Policy(), case, study.state.mean)[0]
            moves = [stretched(fit.posterior, new.posterior, exact)]
            moves += [f.moved(study.state, new, exact) for f in (FlowNetwork(), shipped_flow())]
            for kls, (moved, log_det) in zip(found.values(), moves, strict=True):
                after = log_joints(model, prior, case.retraining.rows, moved)
                log_weights = np.asarray(after + log_det - log_joints(model, prior, rows, exact))
                kls.append(log_of_mean(log_weights) - log_weights.mean())
        yield {"table": name, **{move: float(np.median(kls)) for move, kls in found.items()}}


def milliseconds(work: Callable[[], Any], repeats: int) -> float:
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        jax.block_until_ready(work())
        times.append(time.perf_counter() - start)
    return 1000 * float(np.median(times[1:]))


def nuts_milliseconds(x: Any, y: Any, start: Any, dense: bool) -> float:
    """NumPyro's kernel in one compiled loop, after 1,000 steps of adaptation that are not timed."""
    initialise, advance = hmc(lambda w: w @ w / 2 + jax.nn.softplus((1 - 2 * y) * (x @ w)).sum())

    @jax.jit
    def run(state: Any) -> Any:
        return jax.lax.scan(lambda s, _: (s := advance(s), s.z), state, None, 1000)

    state = run(initialise(start, 1000, dense_mass=dense, rng_key=jax.random.key(0)))[0]
    later, first = run(state)
    effective = effective_sample_size(np.concatenate([first, run(later)[1]])[None])
    # An antithetic chain can make the estimate for a parameter negative, which means very large.
    least = effective[effective > 0].min() / 2
    return milliseconds(lambda: run(state), 2) * 1000 / least


def request_milliseconds(fitted: Retraining) -> dict[str, float]:
    """Both sides are in JAX's default float32, with their data on the device."""
    kept = fitted.rows.weight > 0
    x, y = (jnp.asarray(part[kept], jnp.float32) for part in fitted.rows[:2])
    order, model = np.random.default_rng(0).permutation(len(y)), F.model("logistic", x.shape[1])
    erased, rest = order[: len(y) // 10], order[len(y) // 10 :]
    state = F.learn(model, x, y)[0]
    arguments = state, x[erased], y[erased], jax.random.key(0)

    @jax.jit
    def request(state: Any, x: Any, y: Any, key: Any) -> Any:
        return F.unlearn(model, state, x, y)[0].posterior

    @jax.jit
    def with_draws(state: Any, x: Any, y: Any, key: Any) -> Any:
        return F.distribution(model, F.unlearn(model, state, x, y)[0]).sample(key, (1000,))

    own = milliseconds(lambda: with_draws(*arguments), 30)
    usual, dense = (nuts_milliseconds(x[rest], y[rest], state.mean, d) for d in (False, True))
    return {
        "unlearn, ms": milliseconds(lambda: request(*arguments), 30),
        "with draws, ms": own,
        "NUTS, ms": usual,
        "dense NUTS, ms": dense,
        "times quicker": usual / own,
        "than dense": dense / own,
    }


def speed(folder: Path) -> Table:
    for name, frame in suite_tables(folder).items():
        fitted = studied(frame)[0].full
        with jax.enable_x64(False), jax.default_matmul_precision("default"):
            line = request_milliseconds(fitted)
        yield {"table": name, **line}


@double_precision()
def main(folder: str, *parts: str) -> None:
    warnings.simplefilter("ignore", avu.AvuWarning)
    known = {part.__name__: part for part in (accuracy, families, intervals, draws, speed)}
    for part in parts or known:
        lines = [
            list(line.items()) for line in progress_bar(part, iterable=known[part](Path(folder)))
        ]
        rows = [[value for _, value in line] for line in lines]
        if part != "families":
            columns = list(zip(*(row[1:] for row in rows if row[0] != "spambase"), strict=True))
            means = [float(gmean(c)) if min(c) > 0 else None for c in columns]
            rows.append(["geometric mean, without spambase", *means])
        print(text_table(cell_texts(rows), [name for name, _ in lines[0]]), "\n", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
