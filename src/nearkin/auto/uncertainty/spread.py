"""The size of the residuals below and above a prediction, as a power law for each side.

The local variance of the targets includes their trend, so it is only a first guess at the size of
a residual. Those of counts and prices also grow with the *room*: the distance from a bound.
"""

import numpy as np
from scipy.optimize import minimize

from nearkin._utils.arrays import Floats
from nearkin.auto.uncertainty.intervals import Bounds

# Of the first guess, of the room from the lower bound, and of that from the upper bound.
Exponents = tuple[float, ...]
NO_EXPONENTS: Exponents = (0.0, 0.0, 0.0)

_EXPONENT_RANGES = [(-1.0, 1.0), (0.0, 1.0), (0.0, 1.0)]  # No spread falls as any of them grows.
_PENALTY = 10.0  # With few rows, the first guess stands.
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
        loss = len(sizes) * np.log(ratios.mean()) + _PENALTY * (exponents**2).sum()
        slopes = (centered * ratios[:, None]).sum(axis=0) / ratios.mean()
        return float(loss), 2 * _PENALTY * exponents - slopes

    best = minimize(loss_and_gradient, NO_EXPONENTS, jac=True, bounds=_EXPONENT_RANGES)
    return tuple(best.x.tolist())
