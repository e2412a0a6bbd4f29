"""A classifier's verdict rests on its probabilities, and not on the likeliest class."""

import numpy as np
from sklearn.linear_model import RidgeClassifier

import nearkin as nk
from nearkin.diagnostics.comparison import compare_with_baselines

RNG = np.random.default_rng(0)
IS_RARE = RNG.random(3000) < 0.04
NOISE = RNG.normal(size=(3000, 2))
ROWS = NOISE + 0.6 * IS_RARE[:, None]


def test_a_rare_class_that_is_never_predicted_is_still_ranked():
    result = nk.evaluate(nk.KNeighborsClassifier(300), ROWS, IS_RARE)
    assert not result.predictions.any()
    assert compare_with_baselines(result)[0].startswith("k-NN works here: it ranks")


def test_overconfident_probabilities_are_called_poor():
    result = nk.evaluate(nk.KNeighborsClassifier(12), ROWS, IS_RARE)
    assert "but its probabilities are poor" in compare_with_baselines(result)[0]


def test_a_rare_class_of_noise_is_no_signal():
    result = nk.evaluate(nk.KNeighborsClassifier(300), NOISE, IS_RARE)
    assert "no reliable signal" in compare_with_baselines(result)[0]


def test_without_probabilities_the_predictions_are_judged():
    result = nk.evaluate(RidgeClassifier(), ROWS, ROWS[:, 0] > 0)
    assert "works here: its balanced accuracy" in compare_with_baselines(result)[0]
