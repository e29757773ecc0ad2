"""How far each method's distribution is from the exact posterior of the retained rows."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.stats import gaussian_kde, norm, skew

from avu.certificates.certificate import Certificate, Retraining
from avu.certificates.exact_posterior import kl_bracket
from avu.certificates.monte_carlo import Unlearned, draws_of
from avu.core.gaussian import Gaussian
from avu.learners.nuts import CHAINS, WARM_UP, Chains, sample_posterior
from avu.reports.report import Marginal, MethodRow, spread
from avu.research.config import Evaluation

# The job that is timed is to get so many draws, or effective draws.
_TIMED_DRAWS = 1000
# Chosen by hand: the default draws of a lower end are these many over the rows, within a range.
_PAIRS, _FEWEST_DRAWS, _MOST_DRAWS = 5e6, 200, 10_000


class Rerun(NamedTuple):
    """NUTS on the retained rows. `seconds` is for 1,000 effective draws, once it has adapted."""

    chains: Chains
    seconds: float = np.inf


class AgainstExact(NamedTuple):
    """One method on one request. It has no distribution if the request failed.

    Attributes:
        distribution: What the method gives.
        lower, upper: The ends of the bracket on its KL to the exact posterior.
        seconds: The time to make the distribution from the method's state, and take 1,000 draws.
    """

    distribution: Unlearned | None
    lower: Certificate
    upper: Certificate
    seconds: float


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    """Runs some work twice, and returns the second run's result and time, without compilation."""
    work()
    start = time.perf_counter()
    return jax.block_until_ready(work()), time.perf_counter() - start


def nuts_rerun(retraining: Retraining, per_chain: int, rng: np.random.Generator) -> Rerun:
    """Samples the retained rows' posterior, with the refit as the preconditioner.

    Args:
        retraining: The retained rows, and the refit.
        per_chain: The draws in each chain. With 0, NUTS is not run, and the chains say so.
        rng: For the seed.
    """
    from numpyro.diagnostics import effective_sample_size  # slow to import

    model, _, prior, rows, refit = retraining
    if not per_chain:
        no_draws = np.empty((CHAINS, 0, prior.mean.size))
        return Rerun(Chains(no_draws, "NUTS was not run; evaluation.nuts_draws=1000 runs it"))
    settings = refit.posterior, per_chain, int(rng.integers(2**31))
    chains, seconds = timed(lambda: sample_posterior(model, prior, rows, *settings))
    sampling = seconds * per_chain / (per_chain + WARM_UP)
    return Rerun(chains, float(sampling * _TIMED_DRAWS / effective_sample_size(chains.draws).min()))


def against_exact(
    method: str,
    make: Callable[[], Unlearned | None],
    retraining: Retraining,
    rerun: Rerun,
    settings: Evaluation,
    rng: np.random.Generator,
) -> AgainstExact:
    """Brackets one distribution's KL to the exact posterior, and times it.

    Args:
        method: Its method's name.
        make: Builds the distribution from the method's result, or gives None after a failure.
        retraining, rerun: The retained rows, and draws of their posterior for the upper end.
        settings: They say how many draws the lower end takes.
        rng: For those draws.
    """

    def sampled() -> Unlearned | None:
        if (q := make()) is not None:
            draws_of(q, np.random.default_rng(0), _TIMED_DRAWS)
        return q

    q, seconds = timed(sampled)
    usual = int(np.clip(_PAIRS / len(retraining.rows.y), _FEWEST_DRAWS, _MOST_DRAWS))
    ends = kl_bracket(method, q, retraining, rerun.chains, rng, settings.exact_draws or usual)
    return AgainstExact(q, ends[0], ends[1], seconds)


def of_rerun(method: str, rerun: Rerun, like: AgainstExact) -> AgainstExact:
    """Describes NUTS as a method. It is the reference, so its KL is 0 if it converged."""
    kl = np.inf if rerun.chains.problem else 0.0
    ends = [replace(end, method=method, withheld=None, standard_error=kl) for end in like[1:3]]
    return AgainstExact(None, ends[0].at(kl), ends[1].at(kl), 0.0)


def exact_row(results: Sequence[AgainstExact], n_reruns: int, seconds: float) -> MethodRow:
    """Summarises a method over the requests.

    Args:
        results: One for each request.
        n_reruns: For how many of the first requests NUTS was run.
        seconds: The method's time for a request, to which that of its draws is added.
    """

    def median(ends: Sequence[Certificate]) -> tuple[float, float]:
        """Of an even number it takes the higher, so that the standard error is one request's."""
        value, error = sorted(map(_figure, ends))[len(ends) // 2]
        return value, error

    kl, error = median([result.lower for result in results])
    row: Any = {"kl_to_exact": kl, "kl_to_exact_standard_error": error}
    row["seconds_with_draws"] = seconds + float(np.median([each.seconds for each in results]))
    if n_reruns:
        uppers = [result.upper for result in results[:n_reruns]]
        row |= {f"kl_upper_{k}": v for k, v in spread([_figure(end)[0] for end in uppers]).items()}
        row["kl_lower_median"] = median([result.lower for result in results[:n_reruns]])[0]
        row["kl_standard_error"] = median(uppers)[1]
    return row


def _figure(end: Certificate) -> tuple[float, float]:
    """A figure that is withheld counts as infinite."""
    return (np.inf, np.inf) if end.value is None else (end.value, end.standard_error or 0.0)


def marginal_data(
    names: Sequence[str], chains: Chains, gaussian: Gaussian, q: Unlearned, rng: np.random.Generator
) -> Marginal:
    """Gives the densities of the parameter whose exact posterior is most skewed, for a plot.

    Args:
        names: The parameters' names.
        chains: Draws of the exact posterior, which give a histogram.
        gaussian: The best Gaussian.
        q: The unlearned distribution, whose density is smoothed from its draws.
        rng: For those draws.
    """
    exact = np.concatenate(chains.draws)
    chosen = int(np.abs(skew(exact)).argmax())
    mean, sd = gaussian.mean[chosen], np.asarray(gaussian.covariance)[chosen, chosen] ** 0.5
    low, high = np.quantile(exact[:, chosen], [0.001, 0.999])
    edges = np.linspace(min(low, mean - 3.3 * sd), max(high, mean + 3.3 * sd), 31)
    heights = np.histogram(exact[:, chosen], edges)[0] / len(exact) / np.diff(edges)
    grid = np.linspace(edges[0], edges[-1], 120)
    smoothed = gaussian_kde(draws_of(q, rng, 40_000)[:, chosen])(grid)
    return {
        "parameter": names[chosen],
        "edges": edges,
        "exact": heights,
        "grid": grid,
        "gaussian": norm.pdf(grid, mean, sd),
        "unlearned": smoothed,
    }
