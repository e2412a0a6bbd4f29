"""The bounds that a regressor's targets plainly have, such as zero for counts.

The least target of a trend is no bound, so it is not enough that no target lies beyond a value.
Each rule asks for rows that stop at the value, or that would have passed it if they could.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.optimize import minimize
from scipy.special import ndtri

from nearkin._utils.arrays import Floats, Positions
from nearkin._utils.linear_algebra import solve_ridge
from nearkin.model_selection.splits.row_keys import column_times, ordered_columns
from nearkin.tables.schema import Features, Schema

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


# Of the first guess, of the room from the lower bound, and of that from the upper bound.
Exponents = tuple[float, ...]
NO_EXPONENTS: Exponents = (0.0, 0.0, 0.0)

_EXPONENT_RANGES = [(-1.0, 1.0), (0.0, 1.0), (0.0, 1.0)]  # No spread falls as any of them grows.
_EXPONENT_PENALTY = 10.0  # With few rows, the first guess stands.
_MIN_ROOM = 0.1  # Part of the model file format: the stored exponents were fitted with it.


def log_factors(first_guesses: Floats, predictions: Floats, bounds: Bounds) -> Floats:
    """Give the logarithm of each row's three factors. All is in standard scores."""
    rooms = np.abs(predictions[:, None] - np.array(bounds))
    log_rooms = np.where(np.isfinite(rooms), np.log(rooms + _MIN_ROOM), 0.0)
    return np.column_stack([np.log(first_guesses), log_rooms])


def power_law(logs: Floats, exponents: Exponents | Floats) -> Floats:
    """Give what each row's first guess is to be multiplied by, from its `log_factors`."""
    return np.exp((logs * exponents).sum(axis=1))


def fit_exponents(logs: Floats, sizes: Floats) -> Exponents:
    """Fit the power law to positive `sizes`, by penalised exponential regression."""
    if not len(sizes):
        return NO_EXPONENTS
    centered = logs - logs.mean(axis=0)

    def loss_and_gradient(exponents: Floats) -> tuple[float, Floats]:
        # The negative log likelihood, with the common multiplier at its best value.
        ratios = sizes / power_law(centered, exponents)
        loss = len(sizes) * np.log(ratios.mean()) + _EXPONENT_PENALTY * (exponents**2).sum()
        slopes = (centered * ratios[:, None]).sum(axis=0) / ratios.mean()
        return float(loss), 2 * _EXPONENT_PENALTY * exponents - slopes

    best = minimize(loss_and_gradient, NO_EXPONENTS, jac=True, bounds=_EXPONENT_RANGES)
    return tuple(best.x.tolist())


# The longest horizon that was validated, and the exponent of the growth up to it.
Growth = tuple[float, float]
NO_GROWTH: Growth = (math.inf, 0.0)

# Part of the model file format: the stored scores were divided by the factors that these give.
_OFFSET = 0.1
_RANDOM_WALK_EXPONENT = 0.5

_EXPONENTS = np.linspace(0.05, 1, 20)  # The last is that of a trend that the model misses.
_DRIFT_MARGIN = 1.5  # About Student's t over the normal quantile at 95%, for three origins.


def growth_factors(horizons: Floats, growth: Growth) -> Floats:
    """Give what each spread is multiplied by, which is 1 at a horizon of 0.

    Beyond the validated horizons, errors are taken to grow at least as those of a random walk do.
    """
    reach, exponent = growth
    relative = horizons / reach
    within = (1 + np.minimum(relative, 1) / _OFFSET) ** exponent
    return within * np.maximum(relative, 1) ** max(exponent, _RANDOM_WALK_EXPONENT)


def fit_growth(horizons: Floats, sizes: Floats) -> Growth:
    """Fit the power law to the `sizes` of held-out errors, by exponential regression."""
    reach = float(horizons.max())
    if reach <= 0:
        return NO_GROWTH

    def loss(exponent: float) -> float:
        factors = growth_factors(horizons, (reach, exponent))
        return float(np.log(np.mean(sizes / factors) + 1e-12) + np.log(factors).mean())

    # One horizon says nothing of the growth.
    is_one_horizon = horizons.min() > 0.9 * reach
    return reach, _RANDOM_WALK_EXPONENT if is_one_horizon else float(min(_EXPONENTS, key=loss))


def with_either_drift(residuals: Floats, spreads: Floats, origins: Positions) -> Floats:
    """Give residuals in two rows: with the drift that followed each origin, and with its opposite.

    The errors that follow one origin share a drift. A few origins tell its size only roughly, and
    do not tell which way the next will go. Without a drift, both rows equal `residuals`.
    """
    relative = residuals / spreads
    drifts = (np.bincount(origins, relative) / np.bincount(origins))[origins] * spreads
    return residuals - drifts + _DRIFT_MARGIN * np.array([drifts, -drifts])


Ranges = Mapping[str, tuple[float, float]]

_SLOPE_PENALTY = 0.01  # For each row.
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
    penalty = _SLOPE_PENALTY * len(scores)
    coefficients = solve_ridge(scores.T @ scores, scores.T @ targets[:n_rows], penalty)
    slopes = coefficients / deviations / magnitudes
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
