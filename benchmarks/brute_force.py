"""Two cross-validation problems, with every fold's answer by quadrature. No avu code is used."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import gammaln, logsumexp

ROACH_OPTIONS = {
    "model": "poisson",
    "offset": "log_exposure",
    "prior_scale": 5,
    "standardize": False,
}


def roaches(folder: Path) -> pd.DataFrame:
    """Halving the columns turns one prior scale of 5 into the published 2.5 on the slopes."""
    raw = pd.read_csv(folder / "roaches.csv")
    features = raw[["roach1", "treatment", "senior"]].assign(roach1=np.sqrt(raw.roach1)) / 2
    return features.assign(log_exposure=np.log(raw.exposure2), y=raw.y)


def roach_evidence(table: pd.DataFrame) -> float:
    """Gauss-Hermite quadrature about the mode, up to a constant."""
    x = np.column_stack([np.ones(len(table)), table[["roach1", "treatment", "senior"]]])
    y, offset = table.y.to_numpy(), table.log_exposure.to_numpy()

    def log_joint(points: np.ndarray) -> np.ndarray:
        predictor = points @ x.T + offset
        return (y * predictor - np.exp(predictor) - gammaln(y + 1)).sum(-1) - (points**2).sum(
            -1
        ) / 50

    mode = minimize(lambda point: -log_joint(point), [2.0, 0, 0, 0]).x
    hessian = x.T @ (np.exp(x @ mode + offset)[:, None] * x) + np.eye(4) / 25
    root = np.linalg.inv(np.linalg.cholesky(hessian))
    line, mass = np.polynomial.hermite_e.hermegauss(5)
    nodes = np.array(list(itertools.product(line, repeat=4)))
    log_mass = np.log(list(itertools.product(mass, repeat=4))).sum(1) + (nodes**2).sum(1) / 2
    return float(logsumexp(log_joint(mode + nodes @ root) + log_mass) + np.linalg.slogdet(root)[1])


def radon_evidence(table: pd.DataFrame) -> float:
    """The rest is Gaussian given tau and sigma, which are summed over a grid. Up to a constant."""
    tau, sigma = (
        part.ravel()
        for part in np.meshgrid(np.arange(0.002, 0.6, 0.004), np.arange(0.6, 0.95, 0.005))
    )
    cells = np.column_stack([np.ones(len(table)), table.floor, table.log_uranium, table.log_radon])
    codes = pd.factorize(table.county)[0]
    sizes, sums = np.bincount(codes), np.eye(codes.max() + 1)[codes].T @ cells
    variances = sigma[:, None] ** 2 + sizes * tau[:, None] ** 2
    within = cells.T @ cells - np.einsum(
        "gc,ca,cb->gab", tau[:, None] ** 2 / variances, sums, sums, optimize=True
    )
    products = within / sigma[:, None, None] ** 2 + np.diag([0.01, 0.01, 0.01, 0])
    pivots = np.diagonal(np.linalg.cholesky(products), axis1=1, axis2=2)
    log_det = (
        np.log(variances).sum(1)
        + 2 * (len(table) - len(sizes)) * np.log(sigma)
        + 2 * np.log(pivots[:, :3]).sum(1)
    )
    terms = log_det + pivots[:, 3] ** 2 + tau**2 + sigma**2 + len(table) * np.log(2 * np.pi)
    return float(logsumexp(-terms / 2))
