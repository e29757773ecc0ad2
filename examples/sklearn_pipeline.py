"""Erases patients from a fitted scikit-learn pipeline: python examples/sklearn_pipeline.py"""

import numpy as np
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import avu

X, y = load_breast_cancer(return_X_y=True)
ids = np.arange(len(y))
classifier = LogisticRegression(C=0.1, class_weight="balanced", tol=1e-10)
pipeline = make_pipeline(StandardScaler(), classifier).fit(X, y)

avu.adopt(pipeline, X, y, ids).save("patients.avu")  # the last time that all the rows are needed

model = avu.load("patients.avu")
receipt = model.forget((X[:10], y[:10], ids[:10]))  # the scaler and the class weights forget too
model.save("patients.avu")
print(f"erased {receipt.n_erased} rows, with an estimated KL of {receipt.kl_estimate:.0e} nats")

refit = clone(pipeline).fit(X[10:], y[10:]).predict_proba(X)
for name, served in {"before": pipeline, "after": model.to_sklearn()}.items():
    gap = np.abs(served.predict_proba(X) - refit).max()
    print(f"{name}: the probabilities are within {gap:.4f} of a refit's")
