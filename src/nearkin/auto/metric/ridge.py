"""Many ridge regressions at once: by the normal equations, or if wide by conjugate gradients.

The design matrix is a list of *parts* that stand side by side, each dense or sparse.
"""

from typing import Any

import numpy as np
from scipy import sparse

from nearkin._utils.arrays import Floats, Floats32
from nearkin._utils.linear_algebra import solve_ridge

_MAX_DIRECT_FEATURES = 1024
_MAX_STEPS = 100
_TOLERANCE = 1e-5  # On the squared norm of the residual, relative to its first value.


def fit_ridges(
    parts: list[Any], targets: Floats32, masks: Floats32, penalties: Floats
) -> list[Floats32]:
    """Fit each column of `targets` on the rows where its column of `masks` is 1.

    Gives each part's coefficients, as (feature, fit). Centring takes the place of an intercept.
    """
    widths = [part.shape[1] for part in parts]
    solve = _solve_directly if sum(widths) <= _MAX_DIRECT_FEATURES else _solve_iteratively
    return np.split(solve(parts, targets, masks, penalties), np.cumsum(widths)[:-1])


def _solve_directly(
    parts: list[Any], targets: Floats32, masks: Floats32, penalties: Floats
) -> Floats32:
    """Form the normal equations, once for each run of fits that have the same mask."""
    design = np.hstack([part.toarray() if sparse.issparse(part) else part for part in parts])
    coefficients = np.zeros((design.shape[1], len(penalties)), np.float32)
    starts = 1 + np.flatnonzero((masks[:, 1:] != masks[:, :-1]).any(axis=0))
    for fits in np.split(np.arange(len(penalties)), starts):
        if not (is_used := masks[:, fits[0]] > 0).any():
            continue
        rows, own = design[is_used], targets[is_used][:, fits]
        rows -= rows.mean(axis=0, dtype=np.float64).astype(rows.dtype)
        own = own - own.mean(axis=0)
        is_dual = len(rows) < rows.shape[1]  # The dual form has an unknown for each row.
        gram, products = (rows @ rows.T, own) if is_dual else (rows.T @ rows, rows.T @ own)
        gram = gram.astype(np.float64)
        for penalty in np.unique(penalties[fits]):
            is_own = penalties[fits] == penalty
            solution = solve_ridge(gram, products[:, is_own], penalty)
            coefficients[:, fits[is_own]] = rows.T @ solution if is_dual else solution
    return coefficients


def _solve_iteratively(
    parts: list[Any], targets: Floats32, masks: Floats32, penalties: Floats
) -> Floats32:
    """Run conjugate gradients, which need only products with the parts."""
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
    return coefficients


def ridge_scores(parts: list[Any], coefficients: list[Floats32]) -> Any:
    """Give the predictions without their intercept, as (row, fit)."""
    return sum(part @ own for part, own in zip(parts, coefficients, strict=True))
