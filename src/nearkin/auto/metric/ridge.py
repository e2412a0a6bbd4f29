"""Many ridge regressions at once, by conjugate gradients.

The design matrix is a list of *parts* that stand side by side, each dense or sparse.
"""

from typing import Any

import numpy as np

from nearkin._utils.arrays import Floats, Floats32

_MAX_STEPS = 100
_TOLERANCE = 1e-7  # On the squared norm of the residual, relative to its first value.


def fit_ridges(
    parts: list[Any], targets: Floats32, masks: Floats32, penalties: Floats
) -> list[Floats32]:
    """Fit each column of `targets` on the rows where its column of `masks` is 1.

    Gives each part's coefficients, as (feature, fit). Centring takes the place of an intercept.
    The normal equations are never formed: only products with the parts are needed.
    """
    n_rows = np.maximum(masks.sum(axis=0), 1)
    part_starts = np.cumsum([part.shape[1] for part in parts])[:-1]

    def transposed_product(values: Floats32) -> Floats32:
        centered = masks * (values - (masks * values).sum(axis=0) / n_rows)
        return np.concatenate([part.T @ centered for part in parts])

    residuals = transposed_product(targets)
    coefficients = np.zeros_like(residuals)
    directions = residuals.copy()
    squared_norms = np.einsum("ij,ij->j", residuals, residuals)
    thresholds = np.maximum(squared_norms * _TOLERANCE, 1e-12)
    for _ in range(_MAX_STEPS):
        is_active = squared_norms > thresholds  # A fit that has converged takes steps of 0.
        if not is_active.any():
            break
        products = transposed_product(ridge_scores(parts, np.split(directions, part_starts)))
        products += penalties.astype(np.float32) * directions
        curvatures = np.einsum("ij,ij->j", directions, products)
        step_sizes = is_active * squared_norms / np.where(is_active, curvatures, 1)
        coefficients += step_sizes * directions
        residuals -= step_sizes * products
        previous_norms = squared_norms
        squared_norms = np.einsum("ij,ij->j", residuals, residuals)
        directions *= is_active * squared_norms / np.where(is_active, previous_norms, 1)
        directions += residuals
    return np.split(coefficients, part_starts)


def ridge_scores(parts: list[Any], coefficients: list[Floats32]) -> Any:
    """Give the predictions without their intercept, as (row, fit)."""
    return sum(part @ own for part, own in zip(parts, coefficients, strict=True))
