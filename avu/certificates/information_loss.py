"""The information loss of a deletion rule (*Optimal information deletion and Bayes' theorem*)."""

from dataclasses import replace

import numpy as np

from avu.certificates.certificate import EXACT_POSTERIOR, Certificate, Retraining
from avu.certificates.importance import LogMean
from avu.learners.free_energy import free_energy
from avu.models.densities import expected_total_loss
from avu.values.gaussian import Gaussian
from avu.values.pareto import MAX_PARETO_K
from avu.values.rows import Rows


def information_loss(
    method: str, q: Gaussian, retraining: Retraining, erased: Rows, full: LogMean, retained: LogMean
) -> Certificate:
    """Equation (5), given log p(D) as `full` and log p(D_r) as `retained`:

        Delta[q] = E_q log p(D_e|W) + KL(q || p(W|D)) - log p(D_e|D_r) = KL(q || p(W|D_r)).

    The first term is the forgetting term and the second the regularising term. Their sum is
    the EUBO. Delta is zero only at the optimal rule.
    """
    model, _, prior, rows, _ = retraining
    certificate = Certificate(
        "information_loss",
        method,
        "exact" if model.quadratic else "estimate",
        EXACT_POSTERIOR,
        assumptions=(
            "rows are independent given the parameters",
            f"Pareto k is below {MAX_PARETO_K}",
        ),
    )
    tail = np.max([full.pareto_k, retained.pareto_k])
    if not tail < MAX_PARETO_K:
        return certificate.withhold(f"the evidence's importance weights have Pareto k = {tail:.2f}")
    energy = float(free_energy(model, prior, rows, q).value)
    forgetting = -float(expected_total_loss(model, q, erased))
    return replace(certificate, standard_error=retained.standard_error).at(
        energy + retained.value,
        forgetting=forgetting,
        regularising=energy - forgetting + full.value,
        log_predictive=full.value - retained.value,
    )
