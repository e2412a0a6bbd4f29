"""Many ridge regressions at once, on features that are partly dense and partly sparse."""

from typing import Any

import numpy as np

from nearkin._utils.arrays import Floats, Floats32

_MAX_STEPS = 100
_TOLERANCE = 1e-7  # On the squared residual, relative to the first.


def fit_ridges(
    parts: list[Any], targets: Floats32, masks: Floats32, penalties: Floats
) -> list[Floats32]:
    """Fit each column of `targets` on the rows in its column of `masks`; give each part's slopes.

    Conjugate gradients on the normal equations need nothing of the parts but their products.
    """
    sizes = np.maximum(masks.sum(axis=0), 1)
    cuts = np.cumsum([part.shape[1] for part in parts])[:-1]

    def back(values: Floats32) -> Floats32:
        centered = masks * (values - (masks * values).sum(axis=0) / sizes)
        return np.concatenate([part.T @ centered for part in parts])

    residuals = back(targets)
    slopes, directions = np.zeros_like(residuals), residuals.copy()
    squares = np.einsum("ij,ij->j", residuals, residuals)
    enough = np.maximum(squares * _TOLERANCE, 1e-12)
    for _ in range(_MAX_STEPS):
        is_open = squares > enough
        if not is_open.any():
            break
        images = back(predicted(parts, np.split(directions, cuts)))
        images += penalties.astype(np.float32) * directions
        curvatures = np.einsum("ij,ij->j", directions, images)
        steps = is_open * squares / np.where(is_open, curvatures, 1)
        slopes += steps * directions
        residuals -= steps * images
        previous, squares = squares, np.einsum("ij,ij->j", residuals, residuals)
        directions *= is_open * squares / np.where(is_open, previous, 1)
        directions += residuals
    return np.split(slopes, cuts)


def predicted(parts: list[Any], slopes: list[Floats32]) -> Any:
    """Give the predictions, less a constant."""
    return sum(part @ own for part, own in zip(parts, slopes, strict=True))
