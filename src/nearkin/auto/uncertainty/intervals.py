"""What shapes a regressor's prediction intervals, apart from the conformal quantile itself.

- *Bounds* are values that the target cannot cross, such as zero for counts.
- The *spread* is the expected size of a residual. It has one value below a prediction and another
  above it, and each is a power law.
- For later rows, the spread grows with the *horizon*: the time since the last learned row.
- An average of neighbours stops at the edge of the data, and later rows often lie beyond it. So
  their intervals also reach as far as a linear trend would go.
- A query with missing cells has several draws, and their disagreement widens its interval.

The benchmark suite `interval_coverage` shows the effect of the constants in this module.
"""

import math
from collections.abc import Mapping

import numpy as np
from scipy.optimize import minimize
from scipy.special import ndtri, stdtrit

from nearkin._utils.arrays import Floats, Positions
from nearkin._utils.linear_algebra import solve_ridge
from nearkin.model_selection.splits.row_keys import column_times, ordered_columns
from nearkin.tables.schema import Features, Schema
from nearkin.tables.table import FeatureRows

Bounds = tuple[float, float]  # The lower and the upper one.
UNBOUNDED: Bounds = (-math.inf, math.inf)

# Common lower bounds, the tightest first. An upper bound is sought as a lower bound of minus the
# target, so -1 and -100 stand for the upper bounds of shares and of percentages.
_NATURAL_LIMITS = (0.0, -1.0, -100.0)
_MIN_ROWS = 5  # If this many rows are expected, finding none has a chance of under 1% (Poisson).
_PILE_RATIO = 3  # A least value that is this many times as common as the next one is a bound.


def find_bounds(y: Floats, predictions: Floats, residuals: Floats, scales: Floats) -> Bounds:
    """Find the bounds of the targets `y`. The other arguments describe held-out rows.

    The least value of a rising series is no bound, so it is not enough that no target lies beyond a
    value. Rows must pile up at it, or the held-out errors must show that some would have crossed it
    if they could.
    """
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
    least = float(values[0])
    if len(values) < 2:
        return least if counts[0] >= _MIN_ROWS else -math.inf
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
    """Give how many held-out targets would lie below `limit`, if nothing bounded them.

    That pairs each prediction with every scaled residual.
    """
    scores = np.sort(residuals / scales)
    return float(np.searchsorted(scores, (limit - predictions) / scales).sum() / len(scores))


def _is_skewed_away_from_zero(y: Floats) -> bool:
    """Tell whether non-negative targets are skewed to the right, by a sign test.

    Symmetric targets would lie below 0 as often as above twice their median.
    """
    # The median is taken three standard errors high, or an even spread from 0 would often pass.
    rank = min(len(y) - 1, math.ceil(len(y) / 2 + 1.5 * math.sqrt(len(y))))
    median = np.partition(y, rank)[rank]
    return bool(np.count_nonzero(y / 2 > median) >= _MIN_ROWS)


# The local variance of the targets includes their trend, so its root is only a *first guess* at
# the spread. The errors of counts and prices also grow with the distance from a bound. So the guess
# is multiplied by a power of three factors: itself, and the distance from each bound.
Exponents = tuple[float, ...]
NO_EXPONENTS: Exponents = (0.0, 0.0, 0.0)

_EXPONENT_RANGES = [(-1.0, 1.0), (0.0, 1.0), (0.0, 1.0)]  # No spread falls as any of them grows.
_EXPONENT_PENALTY = 10.0  # It keeps the exponents near 0 when there are few rows.
# Added to a distance from a bound, so that the spread at the bound is not 0.
# Part of the model file format: the stored exponents were fitted with it.
_CLEARANCE_OFFSET = 0.1


def log_factors(first_guesses: Floats, predictions: Floats, bounds: Bounds) -> Floats:
    """Give the logarithm of each row's three factors. All values are in standard scores."""
    clearances = np.abs(predictions[:, None] - np.array(bounds))
    log_clearances = np.where(np.isfinite(clearances), np.log(clearances + _CLEARANCE_OFFSET), 0.0)
    return np.column_stack([np.log(first_guesses), log_clearances])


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
_HORIZON_OFFSET = 0.1
_RANDOM_WALK_EXPONENT = 0.5

# The exponents that are tried. Errors grow linearly if the model misses a trend.
_GROWTH_EXPONENTS = np.linspace(0.05, 1, 20)
_DRIFT_MARGIN = 1.5  # About Student's t over the normal quantile at 95%, for three origins.


def growth_factors(horizons: Floats, growth: Growth) -> Floats:
    """Give what each spread is multiplied by, which is 1 at a horizon of 0.

    Beyond the validated horizons, errors are taken to grow at least as those of a random walk do.
    """
    reach, exponent = growth
    relative = horizons / reach
    within = (1 + np.minimum(relative, 1) / _HORIZON_OFFSET) ** exponent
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
    return reach, _RANDOM_WALK_EXPONENT if is_one_horizon else float(
        min(_GROWTH_EXPONENTS, key=loss)
    )


def with_either_drift(residuals: Floats, spreads: Floats, origins: Positions) -> Floats:
    """Give two copies of the residuals: with each origin's drift enlarged, and with it reversed.

    The *drift* is the mean error of the rows that follow one forecast origin. A few origins show
    its size only roughly, and do not show which way the next will go. If there is no drift, both
    copies equal `residuals`.
    """
    relative = residuals / spreads
    drifts = (np.bincount(origins, relative) / np.bincount(origins))[origins] * spreads
    return residuals - drifts + _DRIFT_MARGIN * np.array([drifts, -drifts])


Ranges = Mapping[str, tuple[float, float]]

_SLOPE_PENALTY = 0.01  # For each row.
_MAX_SLOPE_VALUES = 1 << 22  # Rows times columns. It bounds the memory for fitting the slopes.
_MAX_SHIFT = 1e6  # In standard scores. It keeps an absurd cell from overflowing.
# This quantile moves by the whole trend, so that a 90% interval reaches past it.
_TREND_LEVEL = 0.9


def fit_slopes(schema: Schema, sample: Features, targets: Floats) -> dict[str, float]:
    """Give each number's and date's slope, by ridge regression on shuffled rows."""
    names = ordered_columns(schema)
    n_rows = _MAX_SLOPE_VALUES // len(names)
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


def linear_shifts(
    rows: FeatureRows, schema: Schema, slopes: Mapping[str, float], ranges: Ranges
) -> Floats:
    """Give how far the slopes move the target, from the edge of the `ranges` to each row."""
    shifts = np.zeros(rows.shape[0])
    for name, slope in slopes.items():
        values = column_times(schema, rows, name)
        with np.errstate(over="ignore", invalid="ignore"):
            shift = np.nan_to_num(slope * (values - values.clip(*ranges[name])))
        shifts += shift.clip(-_MAX_SHIFT, _MAX_SHIFT)
    return shifts


def widened_by_trend(
    offsets: Floats, levels: list[float], shifts: Floats, followed: Floats
) -> Floats:
    """Widen intervals on the side towards which a linear trend shifts each row.

    `offsets` are the quantiles' distances from the median, and the shifts are added to them in
    quadrature. `followed` is how far a local linear fit has already moved the prediction, which is
    not added again.
    """
    missed = np.clip(shifts - followed, np.minimum(shifts, 0), np.maximum(shifts, 0))
    normal_scores = ndtri(levels) / ndtri(_TREND_LEVEL)
    added = np.maximum(missed[:, None] * normal_scores, 0)
    return np.sign(normal_scores) * np.hypot(offsets, added)


# Of the t distribution of a missing cell's effect. Its spread is only estimated, from few draws.
_DRAW_DEGREES_OF_FREEDOM = 15


def widened_by_draws(
    offsets: Floats, medians: Floats, levels: list[float], spreads: Floats
) -> Floats:
    """Add the spread between a query's draws to that within them, in quadrature (Rubin's rule).

    `offsets` and `medians` are distances from the prediction. `spreads` has each query's spread
    below the prediction, and above it.
    """
    scores = stdtrit(_DRAW_DEGREES_OF_FREEDOM, levels)
    added = scores * np.where(scores < 0, spreads[:, :1], spreads[:, 1:])
    widened = medians + np.sign(scores) * np.hypot(offsets - medians, added)
    return np.where(added == 0, offsets, widened)


_ROUNDING = 1e-14  # Of a weighted sum of targets, relative to their size.


def beyond_rounding(offsets: Floats, levels: list[float], values: Floats, size: float) -> Floats:
    """Widen the intervals that are narrower than the rounding error of their predictions.

    Where all the neighbours have the query's own target, their mean can miss it in the last digit.
    `size` is that of a typical target.
    """
    margins = _ROUNDING * (np.abs(values)[:, None] + size)
    is_narrow = np.abs(offsets) < margins
    if not np.count_nonzero(is_narrow):
        return offsets
    return np.where(is_narrow, margins * np.sign(np.subtract(levels, 0.5)), offsets)
