"""How a regressor's errors grow with the horizon: the distance beyond the last learned time."""

import math

import numpy as np

from nearkin._utils.arrays import Floats, Positions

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
