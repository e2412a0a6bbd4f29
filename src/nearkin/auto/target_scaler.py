"""Standardising a regressor's targets."""

from typing import NamedTuple

import numpy as np

from nearkin._utils.arrays import Floats
from nearkin.storage.objects import stored


@stored
class TargetScaler(NamedTuple):
    """A regressor learns each amount beside its squared standard score, for local variances."""

    center: float
    spread: float

    @classmethod
    def of(cls, amounts: Floats) -> "TargetScaler":
        """Measure amounts, whatever their order and size."""
        ordered = np.sort(amounts)
        unit = float(np.abs(ordered).max()) or 1.0
        return cls(
            float((ordered / unit).mean() * unit), float((ordered / unit).std() * unit) or 1.0
        )

    def scores(self, amounts: Floats) -> Floats:
        """Standardise amounts."""
        return (amounts - self.center) / self.spread

    def outputs(self, amounts: Floats) -> Floats:
        """Give the two outputs to learn."""
        return np.column_stack([amounts, self.scores(amounts) ** 2])

    def variances(self, means: Floats) -> Floats:
        """Turn local means of the two outputs into variances of the standard scores."""
        return np.maximum(means[:, 1] - self.scores(means[:, 0]) ** 2, 0)
