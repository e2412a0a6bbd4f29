"""Matplotlib figures. Each function takes ``ax=`` and returns it.

Rows of more than two columns are projected on their two principal axes, and the labels say so.
"""

from nearkin.plot.curves import bias_variance, concentration, distances, error_by_k, learning_curve
from nearkin.plot.evaluation import calibration, confusion_matrix, precision_recall, residuals
from nearkin.plot.plane import (
    decision_regions,
    lsh_buckets,
    neighborhood,
    regression_steps,
    voronoi,
)
from nearkin.plot.time_series import alignment

__all__ = [
    "alignment",
    "bias_variance",
    "calibration",
    "concentration",
    "confusion_matrix",
    "decision_regions",
    "distances",
    "error_by_k",
    "learning_curve",
    "lsh_buckets",
    "neighborhood",
    "precision_recall",
    "regression_steps",
    "residuals",
    "voronoi",
]
