"""How far a linear trend would take a target, where a row's numbers leave the learned range.

An average of neighbours stops at the edge of the data. Later rows often lie beyond it, in ways that
no validation on earlier rows has shown, so their intervals also reach as far as such a trend.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import ndtri

from nearkin._utils.arrays import Floats
from nearkin.model_selection.splits.row_keys import column_times, ordered_columns
from nearkin.tables.schema import Features, Schema

Ranges = Mapping[str, tuple[float, float]]

_PENALTY = 0.01  # For each row.
_MAX_VALUES = 1 << 22
_MAX_SHIFT = 1e6  # In standard scores. It keeps an absurd cell from overflowing.
_LEVEL = 0.9  # This quantile moves by the whole trend, so that a 90% interval reaches past it.


def fit_slopes(schema: Schema, sample: Features, targets: Floats) -> dict[str, float]:
    """Give each number's and date's slope, by ridge regression on shuffled rows."""
    names = ordered_columns(schema)
    n_rows = _MAX_VALUES // len(names)
    # A date's first number is its day.
    numbers = sample.numbers[:n_rows, [sample.sources[0].index(name) for name in names]]
    magnitudes = np.maximum(np.abs(numbers).max(axis=0), 1e-300)
    numbers = numbers / magnitudes
    deviations = numbers.std(axis=0)
    deviations[deviations < 1e-12] = np.inf
    scores = (numbers - numbers.mean(axis=0)) / deviations
    gram = scores.T @ scores + _PENALTY * len(scores) * np.eye(len(names))
    slopes = np.linalg.solve(gram, scores.T @ targets[:n_rows]) / deviations / magnitudes
    return dict(zip(names, np.nan_to_num(slopes).tolist(), strict=True))


def linear_shifts(rows: Any, schema: Schema, slopes: Mapping[str, float], ranges: Ranges) -> Floats:
    """Give what the slopes add from the edge of the `ranges` to each row."""
    shifts = np.zeros(rows.shape[0])
    for name, slope in slopes.items():
        values = column_times(schema, rows.column(name))
        with np.errstate(over="ignore", invalid="ignore"):
            shift = np.nan_to_num(slope * (values - values.clip(*ranges[name])))
        shifts += shift.clip(-_MAX_SHIFT, _MAX_SHIFT)
    return shifts


def widened_by_trend(
    offsets: Floats, levels: list[float], shifts: Floats, followed: Floats
) -> Floats:
    """Add the shifts, in quadrature, to the quantiles' `offsets` from the median on their side.

    The part of a shift that a local linear fit has already `followed` is left out.
    """
    missed = np.clip(shifts - followed, np.minimum(shifts, 0), np.maximum(shifts, 0))
    normal_scores = ndtri(levels) / ndtri(_LEVEL)
    added = np.maximum(missed[:, None] * normal_scores, 0)
    return np.sign(normal_scores) * np.hypot(offsets, added)
