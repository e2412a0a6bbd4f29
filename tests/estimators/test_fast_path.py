"""Unusual input gets one outcome: from a new model, a prepared one, and one that learns online."""

import os
import signal
import threading
import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone

import nearkin as nk
from nearkin.predict.training_set import TrainingSet

ROWS = np.random.default_rng(0).normal(size=(40, 2))
Y = np.arange(40) % 3
MODELS = [nk.KNeighborsClassifier(3), nk.KNeighborsRegressor(3, weights="distance")]


@dataclass
class Decay:
    """A weights function that cannot be hashed."""

    rate: float

    def __call__(self, distances):
        return np.exp(-self.rate * distances)


def cold(model):
    return clone(model).fit(ROWS, Y)


def warmed(model):
    for _ in range(64):  # Enough to earn a tree, and then a prepared call.
        model.predict(ROWS[:1])
    return model


def prepared(model):
    return warmed(cold(model))


def online(model):
    model = clone(model).fit(ROWS[:20], Y[:20])
    for row in range(20, len(ROWS)):
        model.partial_fit(ROWS[[row]], Y[[row]])
    return warmed(model)


def outcome(call, model):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = np.asarray(call(model))
            result = result.dtype, result.tolist()
        except (ValueError, TypeError) as error:
            result = type(error), str(error)
    return result, [str(one.message) for one in caught]


def assert_all_agree(call, model):
    expected = outcome(call, cold(model))
    assert outcome(call, prepared(model)) == expected
    assert outcome(call, online(model)) == expected
    return expected[0]


BAD_ROWS = {
    "NaN": np.array([[np.nan, 0]]),
    "infinity": np.array([[0, -np.inf]]),
    "too large": np.array([[1e301, 0]]),
    "a long integer": np.array([[2**53 + 1, 0]]),
    "a long unsigned integer": np.array([[2**63 + 1, 0]], np.uint64),
    "a long integer in a list": [[2**53 + 1, 0]],
    "a long integer beside a float": [[-(2**53) - 1, 0.5]],
    "an integer beyond 64 bits": [[2**70 + 1, 0]],
    "too few columns": np.zeros((1, 1)),
    "too many columns": [[0, 0, 0]],
    "one dimension": np.zeros(2),
    "three dimensions": np.zeros((1, 1, 2)),
    "a ragged list": [[0, [1, 2]]],
    "None": [[None, 0]],
    "a word": [["a", 0]],
    "complex": np.zeros((1, 2), complex),
    "dates": np.zeros((1, 2), "M8[D]"),
    "masked": np.ma.masked_array([[0.0, 1]], [[True, False]]),
}
UNUSUAL_ROWS = {
    "a large float": np.array([[2.0**60, 0]]),
    "a long integer that a float holds": [[2**53, 0]],
    "booleans": np.array([[True, False]]),
    "bytes": np.array([[200, 1]], np.uint8),
    "float16": np.array([[0.1, 1]], np.float16),
    "big-endian": np.array([[0.1, 1]], ">f8"),
    "strided": np.array([[0.1, 9, 1, 9]])[:, ::2],
    "a list of an array": [np.array([0.1, 1])],
    "tuples": ((0.1, 1),),
    "numbers as text": [["0.1", "1"]],
    "objects": np.array([[0.1, 1]], object),
    "sparse": sparse.csr_array([[0.1, 1]]),
    "a frame": pd.DataFrame({"a": [0.1], "b": [1]}),
}


@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_the_three_models_take_three_paths(model, monkeypatch):
    models = cold(model), prepared(model), online(model)
    monkeypatch.setattr(TrainingSet, "search", None)
    with pytest.raises(TypeError, match="not callable"):
        models[0].predict(ROWS[:1])
    assert models[1].predict(ROWS[:1]) == models[2].predict(ROWS[:1])
    monkeypatch.setattr(TrainingSet, "added", None)
    assert models[2].partial_fit(ROWS[:1], Y[:1]).n_samples_fit_ == len(ROWS) + 1


@pytest.mark.parametrize("model", MODELS, ids=repr)
@pytest.mark.parametrize("name", [*BAD_ROWS, *UNUSUAL_ROWS])
def test_a_row(model, name):
    row = (BAD_ROWS | UNUSUAL_ROWS)[name]
    for call in lambda one: one.predict(row), lambda one: one.partial_fit(row, [1]).predict(ROWS):
        kind, _ = assert_all_agree(call, model)
        assert (kind is ValueError) == (name in BAD_ROWS)


@pytest.mark.parametrize("name", [*BAD_ROWS, *UNUSUAL_ROWS])
def test_a_query_to_an_index(name):
    row = (BAD_ROWS | UNUSUAL_ROWS)[name]
    for filters in {}, {"allow": np.arange(30)}:
        index = nk.Index(ROWS)
        expected = outcome(lambda one, filters=filters: one.search(row, 3, **filters), index)
        for _ in range(300):
            index.search(ROWS[:1], 3, **filters)
        assert (
            outcome(lambda one, filters=filters: one.search(row, 3, **filters), index) == expected
        )


@pytest.mark.parametrize("model", MODELS, ids=repr)
@pytest.mark.parametrize(
    "y",
    [[np.nan], [np.inf], [1e301], [None], ["1"], [True], [1.0], [0.5], [7], [[1]], [1, 2], [], 1],
    ids=repr,
)
def test_a_target(model, y):
    assert_all_agree(lambda one: one.partial_fit(ROWS[:1], y).predict(ROWS), model)


@pytest.mark.parametrize("model", MODELS, ids=repr)
@pytest.mark.parametrize(
    "change",
    [
        *({"n_neighbors": k} for k in (3.0, np.int8(3), np.array([3]), True, 0, 41, "3", None)),
        *({"weights": one} for one in (Decay(2), None, "rank", "other", ["uniform"])),
        *({"aggregate": one} for one in ("linear", "median", "vote", "other", ["mean"])),
        *({"ridge": one} for one in ([0.3], np.ones(2))),
        *({"window": one} for one in (5, 0, 50.0)),
    ],
    ids=repr,
)
def test_a_parameter_that_is_set_after_the_fit(model, change):
    def predict_often(one):
        one.set_params(**change)
        return [one.predict(row[None]) for row in ROWS[:20] + 0.1]

    assert_all_agree(predict_often, model)
    assert_all_agree(lambda one: one.set_params(**change).partial_fit(ROWS[:1], [1]).ids_, model)
    kind, result = outcome(predict_often, cold(model))[0]
    in_batch = outcome(lambda one: one.set_params(**change).predict(ROWS[:20] + 0.1), cold(model))
    assert kind == in_batch[0][0]
    if isinstance(kind, np.dtype):
        assert np.ravel(result).tolist() == in_batch[0][1]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("make", [prepared, online])
def test_a_child_that_is_forked_while_threads_predict_and_learn_can_do_both(make):
    model = make(nk.KNeighborsRegressor(1, window=40))
    is_done = threading.Event()

    def learn_and_predict(value):
        row = np.full((1, 2), value)
        return model.partial_fit(row, [value]).predict(row)[0]

    def work():
        while not is_done.is_set():
            learn_and_predict(50.0) if make is online else model.predict(ROWS[:1])

    make(model).partial_fit(ROWS[:1], Y[:1]).predict(ROWS)  # Compiles all that a child needs.
    thread = threading.Thread(target=work)
    thread.start()
    try:
        for _ in range(8):
            if not (child := os.fork()):
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(60)
                try:
                    os._exit(int(learn_and_predict(99.0) != 99))
                finally:
                    os._exit(2)
            assert os.waitpid(child, 0)[1] == 0
    finally:
        is_done.set()
        thread.join()
