"""The fast path for one query gives the bits of a batch."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nearkin as nk
from nearkin.auto.metric.embedding import Softmax
from nearkin.auto.one_query import OneQuerySearch
from nearkin.estimators.neighbors.base import training_set_of
from nearkin.predict.predict import PredictParams
from nearkin.predict.shared_search import SharedSearch
from nearkin.predict.weights import WEIGHT_NAMES

RNG = np.random.default_rng(0)
TABLES = {
    "distinct": RNG.normal(size=(300, 3)),
    "some copies": RNG.normal(size=(200, 3))[np.r_[:200, :4]],
    "duplicate sets": RNG.normal(size=(40, 3))[RNG.integers(0, 40, 2000)],
    "a lattice": RNG.integers(0, 7, (300, 3)),
    "as few as k": RNG.normal(size=(31, 3)),
}


def all_params(aggregates):
    weightings = [*WEIGHT_NAMES, Softmax(2.0), lambda distances: 1 / (1 + distances)]
    return [
        PredictParams(k, weights, aggregate, 3.0, "nearest")
        for k in (1, 7, 30)
        for weights in weightings
        for aggregate in aggregates
    ]


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("is_classifier", [False, True])
def test_one_query_gets_the_answers_of_a_batch(name, is_classifier):
    rows = TABLES[name].astype(np.float32)
    targets = RNG.normal(size=(len(rows), 2))
    if is_classifier:
        model, y = nk.KNeighborsClassifier(), np.digitize(targets[:, 0], [-1, 0])
    else:
        model, y = nk.KNeighborsRegressor(), targets
    model.fit(rows, y, RNG.uniform(0.5, 2, len(rows))).forget([3])
    training_set = training_set_of(model)
    # Enough queries for the search to be prepared, of which some are learned rows.
    queries = training_set.index.validate(np.vstack([rows[:8] + 0.25, rows[:3], rows[8:12] * 0.9]))
    params = all_params(["vote", "linear"] if is_classifier else ["mean", "median", "linear"])
    batch = SharedSearch(training_set, queries, params)
    searches = [OneQuerySearch(training_set, query[None], params) for query in queries]
    for one in params:
        found = np.vstack([search.expected_targets(one) for search in searches])
        assert_array_equal(found, batch.expected_targets(one), err_msg=str(one))


def test_threads_may_ask_for_one_record_each():
    rows = TABLES["distinct"]
    model = nk.AutoRegressor(aggregate="linear").fit(rows[:200], np.sin(rows[:200]).sum(axis=1))
    records = [{"x0": a, "x1": b, "x2": c} for a, b, c in rows[200:].tolist()]
    with ThreadPoolExecutor(4) as pool:
        found = np.vstack(list(pool.map(model.predict_interval, records)))
    assert_array_equal(found, model.predict_interval(rows[200:]))
