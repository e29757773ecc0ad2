"""Standardising rows, and the change of prior that erasing some of them implies."""

import numpy as np

from avu.models.base import Model
from avu.values.affine import Scaling
from avu.values.gaussian import Gaussian
from avu.values.rows import Rows


def scaling_of(model: Model, rows: Rows) -> Scaling:
    """Weighted means and population standard deviations. A constant column keeps a scale of 1."""
    values, share = np.column_stack([rows.x, rows.y]), rows.weight / rows.weight.sum()
    centre = share @ values
    scale = np.sqrt(share @ (values - centre) ** 2)
    scale[scale <= 1e-12 * np.abs(centre)] = 1.0
    centre[0], scale[0] = 0.0, 1.0
    if not model.scales_target:
        centre[-1], scale[-1] = 0.0, 1.0
    return Scaling(centre, scale)


def refit_prior(model: Model, prior: Gaussian, retained: Rows) -> Gaussian:
    """`prior` on the retained rows standardised afresh, written in their present coordinates."""
    return model.reparametrisation(scaling_of(model, retained)).pull_back(prior)
