"""Standardising a regressor's targets, and estimating their local variance."""

from typing import NamedTuple

import numpy as np

from nearkin._utils.arrays import Floats
from nearkin.storage.objects import stored


@stored
class TargetScaler(NamedTuple):
    """The mean and the standard deviation of the training targets."""

    center: float
    scale: float

    @classmethod
    def of(cls, y: Floats) -> "TargetScaler":
        """Fit to targets."""
        ordered = np.sort(y)  # So that rounding does not depend on row order.
        # Dividing by the largest magnitude first keeps the variance from overflowing.
        magnitude = float(np.abs(ordered).max()) or 1.0
        scaled = ordered / magnitude
        return cls(float(scaled.mean() * magnitude), float(scaled.std() * magnitude) or 1.0)

    def standardize(self, y: Floats) -> Floats:
        """Give the standard scores of targets."""
        return (y - self.center) / self.scale

    def outputs(self, y: Floats) -> Floats:
        """Give the two outputs that a member learns: the target, and its squared standard score."""
        # Part of the model file format: the members store these two columns as their targets.
        return np.column_stack([y, self.standardize(y) ** 2])

    def variances(self, means: Floats) -> Floats:
        """Give the variance of the standard score z, E[z²] − E[z]², from means of `outputs`."""
        return np.maximum(means[:, 1] - self.standardize(means[:, 0]) ** 2, 0)
