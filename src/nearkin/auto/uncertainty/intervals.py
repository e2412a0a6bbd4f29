"""The bounds that a regressor's targets plainly have, such as zero for counts.

The least target of a trend is no bound, so it is not enough that no target lies beyond a value.
Each rule asks for rows that stop at the value, or that would have passed it if they could.
"""

import math

import numpy as np

from nearkin._utils.arrays import Floats

Bounds = tuple[float, float]  # The lower and the upper one.
UNBOUNDED: Bounds = (-math.inf, math.inf)

# Lower bounds, the tightest first. Negated, they are upper ones: of shares and of percentages.
_NATURAL_LIMITS = (0.0, -1.0, -100.0)
_MIN_ROWS = 5  # Where this many rows are expected, there is none in under 1% of samples.
_PILE_RATIO = 3


def find_bounds(y: Floats, predictions: Floats, residuals: Floats, scales: Floats) -> Bounds:
    """Find the bounds of the targets `y`. The other arguments describe held-out rows."""
    lower = _lower_bound(y, predictions, residuals, scales)
    upper = -_lower_bound(-y, -predictions, -residuals, scales)
    return lower + 0.0, upper + 0.0  # Never -0.0.


def bounds_allowing(bounds: Bounds, y: Floats) -> Bounds:
    """Give up each bound that some new targets cross."""
    lower, upper = bounds
    if (y < lower).any():
        lower = -math.inf
    if (y > upper).any():
        upper = math.inf
    return lower, upper


def _lower_bound(y: Floats, predictions: Floats, residuals: Floats, scales: Floats) -> float:
    values, counts = np.unique(y, return_counts=True)
    if len(values) < 2:
        return -math.inf
    least = float(values[0])
    if least == 0 and counts[0] > 1:  # A trend may end at exactly 0, but hardly twice.
        return least
    if counts[0] >= _MIN_ROWS:
        is_piled_up = counts[0] >= _PILE_RATIO * counts[1]
        # Targets are often rounded, so one has crossed only if it would round to a lower value.
        beyond = least - (values[1] - least) / 2
        is_cut_off = _expected_below(beyond, predictions, residuals, scales) >= _MIN_ROWS
        if least in _NATURAL_LIMITS or is_piled_up or is_cut_off:
            return least
    if least >= 0 and _is_skewed_away_from_zero(y):
        return 0.0
    for limit in _NATURAL_LIMITS:
        if limit <= least and _expected_below(limit, predictions, residuals, scales) >= _MIN_ROWS:
            return limit
    return -math.inf


def _expected_below(limit: float, predictions: Floats, residuals: Floats, scales: Floats) -> float:
    """Give how many held-out targets would lie below `limit`, if any residual could go anywhere."""
    scores = np.sort(residuals / scales)
    return float(np.searchsorted(scores, (limit - predictions) / scales).sum() / len(scores))


def _is_skewed_away_from_zero(y: Floats) -> bool:
    """Make a sign test: symmetric targets are below 0 as often as above twice their median."""
    # The median is taken three standard errors high, or an even spread from 0 would often pass.
    rank = min(len(y) - 1, math.ceil(len(y) / 2 + 1.5 * math.sqrt(len(y))))
    median = np.partition(y, rank)[rank]
    return bool(np.count_nonzero(y / 2 > median) >= _MIN_ROWS)
