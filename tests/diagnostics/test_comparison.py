"""A verdict follows from the table of scores, by one rule."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import RidgeClassifier

import nearkin as nk
from nearkin.diagnostics.comparison import verdict_paragraphs

RNG = np.random.default_rng(0)
IS_RARE = RNG.random(3000) < 0.04
NOISE = RNG.normal(size=(3000, 2))
ROWS = NOISE + 0.6 * IS_RARE[:, None]


def test_a_rare_class_that_is_never_predicted_is_still_ranked():
    result = nk.evaluate(nk.KNeighborsClassifier(300), ROWS, IS_RARE)
    assert not result.predictions.any()
    assert verdict_paragraphs(result)[0][0].startswith("k-NN works here (AUC")


def test_overconfident_probabilities_are_called_poor():
    result = nk.evaluate(nk.KNeighborsClassifier(12), ROWS, IS_RARE)
    assert "but its probabilities are poor." in verdict_paragraphs(result)[0][1]


def test_a_rare_class_of_noise_is_no_signal():
    result = nk.evaluate(nk.KNeighborsClassifier(300), NOISE, IS_RARE)
    assert "no reliable signal" in verdict_paragraphs(result)[0][0]


def test_without_probabilities_the_predictions_are_judged():
    result = nk.evaluate(RidgeClassifier(), ROWS, ROWS[:, 0] > 0)
    assert "works here (balanced accuracy" in verdict_paragraphs(result)[0][0]


def verdict(scores, intervals, baselines, classes=None):
    result = nk.evaluate(nk.KNeighborsRegressor(1), [[0], [1]], [0, 1])
    result = replace(result, scores=scores, intervals=intervals, baselines=baselines)
    return " ".join(verdict_paragraphs(replace(result, classes=classes))[0])


@pytest.mark.parametrize(
    ("auc", "loss", "words"),
    [
        (0.81, 0.50, "is ahead on AUC, and behind on log loss"),
        (0.90, 0.50, "is ahead on AUC, and behind on log loss"),
        (0.90, 0.41, "is ahead on AUC, and behind on log loss"),
        (0.79, 0.30, "is ahead on log loss, and behind on AUC"),
        (0.81, 0.41, "does about as well"),
        (0.90, 0.39, "does better"),
        (0.80, 0.30, "does better"),
        (0.79, 0.50, "and a linear model (AUC 0.790, log loss 0.500)."),
    ],
)
def test_neither_beats_the_other_if_it_is_behind_on_a_score(auc, loss, words):
    text = verdict(
        {"roc_auc": 0.8, "log_loss": 0.4},
        {"roc_auc": (0.77, 0.83), "log_loss": (0.37, 0.43)},
        {
            "majority": {"roc_auc": 0.5, "log_loss": 0.69},
            "linear": {"roc_auc": auc, "log_loss": loss},
        },
        classes=np.arange(2),
    )
    assert words in text
    assert text.count("linear model") == 1
    assert ("k-NN works" in text) == (words != "does better")


@pytest.mark.parametrize(
    ("r2", "mean", "words"),
    [
        (0.194, -9.467, "works"),
        (-0.2, -9.467, "finds a signal"),
        (0.194, -0.1, "is not clearly better than guessing"),
        (-0.2, -0.1, "finds no reliable signal"),
    ],
)
def test_a_model_that_is_ahead_of_guessing_is_never_said_to_have_no_signal(r2, mean, words):
    text = verdict({"r2": r2}, {"r2": (r2 - 0.5, r2 + 0.3)}, {"mean": {"r2": mean}})
    assert text.startswith(f"k-NN {words} here")
