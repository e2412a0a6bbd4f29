"""The Adam optimiser (Kingma and Ba, 2015), with decoupled weight decay (AdamW)."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin.simd.compiler import kernel


class AdamSettings(NamedTuple):
    """The constants of an optimiser."""

    beta1: float  # The share of the mean gradient that each step keeps.
    beta2: float  # The same, for the mean squared gradient.
    epsilon: float  # Added to the root of the mean squared gradient.
    # Whether epsilon is added before that root's bias is corrected. The paper has both forms.
    is_epsilon_uncorrected: bool = False
    # Added to each gradient, so that the moments of an unused parameter do not become subnormal.
    gradient_offset: float = 0.0


class Adam:
    """The moments of one vector of parameters. One thread at a time may use it.

    `learning_rates` and `decays` have an entry for each parameter. All the arithmetic is in the
    dtype of `learning_rates`.
    """

    def __init__(
        self, settings: AdamSettings, learning_rates: NDArray[Any], decays: NDArray[Any]
    ) -> None:
        self._settings = settings
        self._learning_rates = learning_rates
        self._decays = decays
        self._moments = np.zeros((2, len(learning_rates)), learning_rates.dtype)
        self.n_steps = 0

    def step(self, values: NDArray[Any], gradient: NDArray[Any], rate_factor: float) -> None:
        """Move the parameters `values`, in place, with the learning rates times `rate_factor`."""
        beta1, beta2, epsilon, is_epsilon_uncorrected, offset = self._settings
        self.n_steps += 1
        first_bias, second_bias = 1 - beta1**self.n_steps, 1 - beta2**self.n_steps
        if is_epsilon_uncorrected:
            factor, second_bias = rate_factor * (second_bias**0.5 / first_bias), 1.0
        else:
            factor = rate_factor / first_bias
        scalars = np.array(
            [1 - beta1, 1 - beta2, second_bias, epsilon, offset, factor], self._moments.dtype
        )
        _step(values, gradient, self._moments, self._learning_rates, self._decays, scalars)


@kernel
def _step(
    values: NDArray[Any],
    gradient: NDArray[Any],
    moments: NDArray[Any],
    learning_rates: NDArray[Any],
    decays: NDArray[Any],
    scalars: NDArray[Any],
) -> None:
    first_rate, second_rate, second_bias = scalars[0], scalars[1], scalars[2]
    epsilon, offset, factor = scalars[3], scalars[4], scalars[5]
    for at in range(gradient.shape[0]):
        derivative = gradient[at] + offset
        first = moments[0, at] + first_rate * (derivative - moments[0, at])
        second = moments[1, at] + second_rate * (derivative * derivative - moments[1, at])
        moments[0, at], moments[1, at] = first, second
        move = factor * learning_rates[at] * first / (np.sqrt(second / second_bias) + epsilon)
        values[at] -= move + decays[at] * values[at]
