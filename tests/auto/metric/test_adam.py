"""The Adam kernel, against the algorithm as its paper writes it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from nearkin.auto.metric.adam import Adam, AdamSettings


@pytest.mark.parametrize("is_uncorrected", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 1e-5)])
def test_steps_are_those_of_the_paper(dtype, tolerance, is_uncorrected):
    rng = np.random.default_rng(0)
    rates, decays, values = (rng.random((3, 7)) * [[0.1], [0.01], [5]]).astype(dtype)
    adam = Adam(AdamSettings(0.8, 0.95, 0.1, is_uncorrected), rates, decays)
    expected, first, second = values.astype(float), 0.0, 0.0
    for step in range(1, 20):
        gradient = rng.normal(size=7).astype(dtype)
        adam.step(values, gradient, rate_factor=1 / step)

        first = 0.8 * first + 0.2 * gradient.astype(float)
        second = 0.95 * second + 0.05 * gradient.astype(float) ** 2
        epsilon = 0.1 / np.sqrt(1 - 0.95**step) if is_uncorrected else 0.1
        direction = first / (1 - 0.8**step) / (np.sqrt(second / (1 - 0.95**step)) + epsilon)
        expected -= rates * direction / step + decays * expected
        assert_allclose(values, expected, atol=tolerance)
