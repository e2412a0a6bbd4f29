"""The search for the least ef, and the confidence bound that it goes by."""

import numpy as np
import pytest

from nearkin.algorithms.recall import calibration


@pytest.mark.parametrize("target", [0.5, 0.9, 0.99, 0.99999])
def test_the_least_ef_is_found_in_a_few_tries(target):
    tried = []

    def recall_at(ef):
        tried.append(ef)
        return 1 - 4 / ef**1.3

    ef = calibration.find_ef(recall_at, target, 10, 2000)
    needed = max(10, (4 / (1 - target)) ** (1 / 1.3))
    assert len(tried) < 10
    if needed > 2000:
        assert ef is None
    else:
        assert needed <= ef <= 1.07 * needed + 1


def test_the_margin_covers_sampling_error():
    samples = np.random.default_rng(0).random((2000, 300)) < 0.9
    assert 0 < np.mean([calibration.recall_lower_bound(one) > 0.9 for one in samples]) < 0.02
