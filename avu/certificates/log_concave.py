"""A proved bound on the KL to the exact posterior, from the log-Sobolev inequality."""

from dataclasses import replace

import numpy as np

from avu.certificates.certificate import EXACT_POSTERIOR, Certificate, Retraining
from avu.learners.free_energy import free_energy
from avu.models.densities import log_joint_gradients
from avu.values.gaussian import Gaussian
from avu.values.precision import Array


def log_concave_bound(
    method: str, q: Gaussian, retraining: Retraining, rng: np.random.Generator, confidence: float
) -> Certificate:
    """If -log p has Hessian at least A, then KL(q || p) <= E_q |grad log q - grad log p|^2 / 2,
    in the norm of A^-1 (Bakry and Emery 1985).

    For a quadratic loss, A is the Hessian and the expectation is in closed form. Otherwise A
    is the prior's precision, and an average of N draws would be only an estimate. But the
    integrand's root is Lipschitz, with a constant c that the likelihood's largest curvature
    gives. So by Gaussian concentration, with probability 1 - delta, the expectation's root
    exceeds the average's by at most c (1 + sqrt(2 log(1 / delta))) / sqrt(N).
    """
    model, _, prior, rows, _ = retraining
    certificate = Certificate(
        "kl_log_concave",
        method,
        "bound",
        EXACT_POSTERIOR,
        confidence=confidence,
        assumptions=("the likelihood is log-concave", "its curvature is bounded"),
    )
    if not model.log_concave:
        return certificate.withhold(f"the {model.name} likelihood is not log-concave")
    if not np.isfinite(q.log_normaliser + q.mean.sum()):
        return certificate.at(np.inf)
    root = np.linalg.inv(np.linalg.cholesky(q.precision)).T
    if model.quadratic:
        energy = free_energy(model, prior, rows, q)
        metric: Array = np.linalg.inv(np.linalg.cholesky(energy.excess + q.precision))
        fisher = ((metric @ energy.gradient) ** 2).sum() + (
            (metric @ energy.excess @ root) ** 2
        ).sum()
        return replace(certificate, confidence=1.0).at(float(fisher) / 2)
    ceiling = model.curvature_ceiling(rows)
    if ceiling is None:
        return certificate.withhold(f"the {model.name} likelihood's curvature is not bounded")

    metric = np.linalg.inv(np.linalg.cholesky(prior.precision))
    # The loss's Hessian is ceiling / 2, give or take as much again.
    centre = np.linalg.norm(metric @ (prior.precision + ceiling / 2 - q.precision) @ root, 2)
    swing = np.sqrt(
        np.linalg.norm(metric @ ceiling @ metric.T, 2) * np.linalg.norm(root.T @ ceiling @ root, 2)
    )
    count = int(np.clip(2e7 / len(rows.y), 32, 20_000))
    moves = rng.standard_normal((count, q.mean.size)) @ root.T
    gaps = (
        np.asarray(log_joint_gradients(model, prior, rows, q.mean + moves)) + moves @ q.precision
    ) @ metric.T
    average = (gaps**2).sum(1).mean()
    margin = (centre + swing / 2) * (1 + np.sqrt(-2 * np.log1p(-confidence))) / np.sqrt(count)
    return certificate.at((np.sqrt(average) + margin) ** 2 / 2, without_sampling_margin=average / 2)
