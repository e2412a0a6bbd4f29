"""Limits that keep the code easy to follow."""

import re
import sys
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import BaseEstimator

import nearkin as nk
from nearkin.algorithms.config import SearchParams
from nearkin.predict import predict as predict_module

SOURCE = Path(nk.__file__).parent
PUBLIC = [getattr(nk, name) for name in nk.__all__]
ESTIMATORS = [one for one in PUBLIC if isinstance(one, type) and issubclass(one, BaseEstimator)]
ROWS = np.random.default_rng(0).random((5000, 3))
Y = (ROWS[:, 0] > 0.5).astype(int)


def functions_entered(call):
    """Give the code of each Python function of ours that runs in a call, once it is compiled."""
    call()
    entered = set()
    sys.setprofile(lambda frame, event, _: event == "call" and entered.add(frame.f_code))
    try:
        call()
    finally:
        sys.setprofile(None)
    return {code for code in entered if Path(code.co_filename).is_relative_to(SOURCE)}


@pytest.mark.parametrize(
    "cls", [*ESTIMATORS, nk.distributed.KNeighborsClassifier, nk.distributed.KNeighborsRegressor]
)
def test_an_estimator_has_at_most_six_of_our_classes_in_its_ancestry(cls):
    assert len([one for one in cls.__mro__ if one.__module__.startswith("nearkin")]) <= 6


@pytest.mark.parametrize(
    "model",
    [
        nk.KNeighborsClassifier(),
        nk.RadiusNeighborsRegressor(),
        nk.KNeighborsRegressorCV([1, 3]),
        nk.AutoClassifier(),
        nk.AutoRegressor(),
    ],
    ids=repr,
)
def test_every_estimator_predicts_through_the_one_function(model):
    model.fit(ROWS[:60], Y[:60])
    assert predict_module.predict.__code__ in functions_entered(lambda: model.predict(ROWS[:2]))


def test_only_the_index_reads_its_snapshot():
    readers = {
        path.relative_to(SOURCE).parts[0]
        for path in SOURCE.rglob("*.py")
        if re.search(r"[._]snapshot\b", path.read_text("utf-8"))
    }
    assert readers == {"index"}


@pytest.mark.parametrize("cls", [one for one in ESTIMATORS if issubclass(one, SearchParams)])
def test_every_search_parameter_reaches_the_index(cls):
    given = {
        "algorithm": "graph",
        "recall": 0.5,
        "algorithm_params": {"ef": 40},
        "n_jobs": 1,
        "random_state": 7,
        "device": "cpu",
        "memory": "10MB",
    }
    assert set(given) == {field.name for field in fields(SearchParams)}
    model = cls(**given).fit(ROWS[:300], Y[:300])
    model = getattr(model, "best_estimator_", model)
    assert vars(model._fitted().index.params) == given
    assert model.algorithm_ == "graph"


@pytest.mark.parametrize("seed", [None, np.random.RandomState(1)], ids=["None", "RandomState"])
def test_an_estimator_takes_scikit_learns_other_seeds(seed):
    model = nk.KNeighborsClassifier(algorithm="graph", recall=0.5, random_state=seed)
    first, second = (model.fit(ROWS[:300], Y[:300]).kneighbors(ROWS[-50:]) for _ in range(2))
    np.testing.assert_array_equal(first, second)
