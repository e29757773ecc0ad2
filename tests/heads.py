"""Tables for heads at their mode, and references that share no code with the fit."""

import math
import warnings

import numpy as np
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression, Ridge

from avu import functional as F
from avu.core.gaussian import IndependentNormal
from avu.core.rows import Rows
from avu.learners.mode import Mode
from avu.models.heads import ClassifierHead, Head

HEADS = {"logistic": ClassifierHead(), "softmax": ClassifierHead(3), "ridge": Head()}


def arrays(model, n=600, c=5, seed=0, tails=0.0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, c)) * np.exp(tails * rng.normal(size=(n, 1)))
    scores = 1.5 * x @ rng.normal(size=(c, 3)) / c**0.5 + rng.gumbel(size=(n, 3))
    y = {"logistic": scores[:, 0] > scores[:, 1], "softmax": scores.argmax(1)}.get(model)
    return x, scores[:, 0] if y is None else y.astype(int), np.arange(n)


def part(table, rows):
    return tuple(column[rows] for column in table)


def designed(table):
    return Rows.of(np.c_[np.ones(len(table[0])), table[0]], table[1])


def penalty(ridge, n_columns, intercept=0.0):
    return np.r_[intercept, np.full(n_columns - 1, float(ridge))]


def likelihood(model):
    return F.model(model, 1, n_classes=3 if model == "softmax" else None).likelihood


def learned(model, rows, ridge, proved=False):
    precisions = np.tile(ridge, likelihood(model).n_outputs)
    prior = IndependentNormal(0 * precisions, precisions)
    return F.learn(likelihood(model), rows, prior=prior, learner=Mode(proved))[0]


def by_scikit_learn(model, table, prior_scale=1.0, intercept_scale=math.inf):
    """An intercept has a prior of its own if its column of ones is scaled to match."""
    (x, y, _), free, stretch = table, math.isinf(intercept_scale), intercept_scale / prior_scale
    peer = LogisticRegression(C=prior_scale**2, solver="newton-cg", tol=1e-13, max_iter=1000)
    peer = Ridge(prior_scale**-2) if model == "ridge" else peer
    with warnings.catch_warnings(action="ignore"):  # its line search ends in rounding
        peer.set_params(fit_intercept=free).fit(x if free else np.c_[stretch + 0 * y, x], y)
    w = np.atleast_2d(peer.coef_)
    return (np.c_[peer.intercept_, w] if free else np.c_[stretch * w[:, 0], w[:, 1:]]).ravel()


def derivatives(head, rows, ridge, w):
    """The gradient and Hessian of the objective, from the textbook formulas."""
    t = rows.x @ w.T
    if head.quadratic:
        slopes, blocks = t - rows.y[:, None], np.ones((len(t), 1, 1))
    else:
        p, basis = softmax(t @ head.logits.T, 1), head.logits
        slopes = (p - np.eye(len(basis))[rows.y.astype(int)]) @ basis
        blocks = basis.T @ (p[:, :, None] * (np.eye(len(basis)) - p[:, None])) @ basis
    outer = (rows.weight[:, None] * rows.x)[:, :, None] * rows.x[:, None]
    hessian = np.tensordot(blocks, outer, (0, 0)).transpose(0, 2, 1, 3).reshape(w.size, -1)
    gradient = (slopes.T * rows.weight) @ rows.x + ridge * w
    return gradient.ravel(), hessian + np.diag((ridge + 0 * w).ravel())


def newton_refit(head, rows, ridge, w):
    for _ in range(30):
        gradient, hessian = derivatives(head, rows, ridge, w)
        step = np.linalg.solve(hessian, gradient)
        w = w - step.reshape(w.shape) / max(1, (step @ gradient) ** 0.5)
        if step @ gradient < 1e-16:
            return w
    raise AssertionError("the reference did not converge")
