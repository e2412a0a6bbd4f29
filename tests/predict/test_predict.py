"""The prediction function on batches that are written by hand."""

import numpy as np
import pytest

from nearkin.index.search.ties import Neighborhoods
from nearkin.predict.classes import NO_CLASS_WEIGHTS, ClassWeights
from nearkin.predict.neighbor_targets import NO_TIE_SETS, total_by_set
from nearkin.predict.neighbors import NeighborBatch
from nearkin.predict.predict import PredictParams, predict, predict_probabilities
from nearkin.predict.shared_search import predict_many


def batch_of(
    distances, targets, sizes=None, entries=None, groups=NO_TIE_SETS, n_classes=(), weights=None
):
    width = len(distances)
    found = Neighborhoods(
        slice(0, 1),
        np.array([distances], float),
        np.array([entries or range(width)]),
        np.array([sizes or [1] * width]),
        np.array([width]),
        np.array([np.inf]),
    )
    class_weights = NO_CLASS_WEIGHTS if weights is None else ClassWeights(np.array(weights, float))
    targets = [np.array([targets], float)]
    return NeighborBatch(
        found, None, targets, np.ones((1, width)), [groups], [class_weights], n_classes
    )


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        (PredictParams(1, "uniform", "mean"), 10),
        (PredictParams(2, "uniform", "mean"), (10 + (20 + 40) / 2) / 2),  # Two rows share rank 2.
        (PredictParams(3, "distance", "mean"), (10 + 20 / 2 + 40 / 2) / 2),
        (PredictParams(4, "rank", "mean"), (4 * 10 + 2.5 * (20 + 40) + 80) / 10),
        (PredictParams(4, "uniform", "median"), 30),
        (PredictParams(0, "triangular", "mean", radius=4.0), (3 * 10 + 2 * 20 + 2 * 40) / 7),
    ],
)
def test_averages(params, expected):
    batch = batch_of([1, 2, 2, 4], [10, 20, 40, 80])
    assert predict(batch, params)[0] == pytest.approx([expected])


def test_a_row_is_subtracted_from_its_group():
    group = total_by_set(np.array([0, 3]), np.array([1.0, 100.0, 3.0]), np.ones(3))
    batch = batch_of([0, 0, 1.5], [100, np.nan, 8], [-1, 3, 1], [7, ~0, 2], group)
    assert predict(batch, PredictParams(3, "uniform", "mean"))[0].tolist() == [4]


@pytest.mark.parametrize(("tie_break", "winner"), [("first", 0), ("nearest", 1)])
def test_a_tied_vote(tie_break, winner):
    batch = batch_of([1, 2], [1, 0], n_classes=(3,))
    params = PredictParams(2, "uniform", "vote", tie_break=tie_break)
    (probabilities,) = predict_probabilities([batch], params, 1, [3])
    assert predict(batch, params)[0].tolist() == [winner]
    assert probabilities.argmax() == winner
    np.testing.assert_allclose(probabilities, [[0.5, 0.5, 0]])


@pytest.mark.parametrize("aggregate", ["mean", "vote"])
def test_every_k_in_one_pass_equals_each_k_alone(aggregate):
    rng = np.random.default_rng(0)
    all_params = [
        PredictParams(k, weights, aggregate, tie_break=tie_break)
        for k in rng.permutation(12) + 1
        for weights in ("uniform", "distance", "distance_squared", "rank")
        for tie_break in ("first", "nearest")
    ]
    for _ in range(20):
        distances = np.sort(rng.integers(0, 6, 12))
        voting = {"n_classes": (3,), "weights": [1, 2, 1]} if aggregate == "vote" else {}
        batch = batch_of(distances, rng.integers(0, 3, 12), **voting)
        alone = [predict(batch, params)[0][0] for params in all_params]
        np.testing.assert_allclose(predict_many(batch, all_params)[0, :, 0], alone, atol=1e-14)
