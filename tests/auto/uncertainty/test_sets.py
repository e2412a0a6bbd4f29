"""Prediction sets cover each class, however rare."""

import copy
import math

import numpy as np
import pytest

import nearkin as nk
from nearkin.auto.tuning.folds import make_cv_plan
from nearkin.auto.uncertainty.conformal import ConformalScores

NAMES = np.array(["usual", "scarce", "rare"])


def rows_of(classes, seed):
    return np.random.default_rng(seed).normal(size=(len(classes), 2)) + np.eye(3, 2, -1)[classes]


CLASSES = np.repeat([0, 1, 2], [4300, 500, 200])
X = rows_of(CLASSES, seed=0)
QUERIES = rows_of(np.zeros(50, int), seed=1)


@pytest.fixture(scope="module")
def model():
    return nk.AutoClassifier(n_jobs=1).fit(X, NAMES[CLASSES])


def covered_share(model, number, coverage=0.9):
    sets = model.predict_set(rows_of(np.full(2000, number), seed=2), coverage)
    return np.mean([NAMES[number] in one for one in sets])


@pytest.mark.parametrize("coverage", [0.7, 0.9])
@pytest.mark.parametrize("number", [1, 2])
def test_a_rare_class_is_covered_at_the_level(model, number, coverage):
    assert covered_share(model, number, coverage) == pytest.approx(coverage, abs=0.07)


def test_the_common_class_is_covered(model):
    assert covered_share(model, 0) > 0.88


def test_the_threshold_is_the_conformal_quantile_of_the_class():
    scores = {"a": np.arange(1, 30) / 30, "b": np.arange(1, 9) / 9}
    found = ConformalScores(np.empty(0), class_scores=scores)
    assert found.max_class_scores(np.array(["a", "b", "c"]), 0.9).tolist() == [
        0.9,
        math.inf,
        math.inf,
    ]


def test_a_class_of_too_few_rows_is_in_every_set():
    labels = np.where(np.arange(300) < 5, "few", np.where(X[:300, 0] > 0, "right", "left"))
    sets = nk.AutoClassifier().fit(X[:300], labels).predict_set(QUERIES)
    assert all("few" in one for one in sets)
    assert np.mean([len(one) for one in sets]) < 2.2


def test_a_class_added_later_is_in_every_set_and_moves_no_other(model):
    extended = copy.copy(model).partial_fit([[50, 50]], ["added"])
    sets = extended.predict_set(QUERIES)
    assert [one[-1] for one in sets] == ["added"] * len(QUERIES)
    assert [one[:-1] for one in sets] == model.predict_set(QUERIES)


def test_a_forgotten_class_leaves_no_label_in_the_file(model, tmp_path):
    nk.save(copy.copy(model).forget(np.flatnonzero(CLASSES == 1)), tmp_path / "model.nk")
    assert b"scarce" not in (tmp_path / "model.nk").read_bytes()


def test_rows_without_a_vote_stay_covered_when_their_class_gets_rarer():
    model = nk.AutoClassifier(n_neighbors=3).fit(X[::4], NAMES[CLASSES[::4]])
    model.partial_fit(QUERIES, ["usual"] * len(QUERIES))
    assert covered_share(model, 2) > 0.88


def test_row_order_and_threads_do_not_change_the_sets(model):
    again = nk.AutoClassifier(n_jobs=2).fit(X[::-1], NAMES[CLASSES][::-1])
    assert again.predict_set(X[::10] + 0.1) == model.predict_set(X[::10] + 0.1)


def test_a_saved_model_gives_the_same_sets(model, tmp_path):
    nk.save(model, tmp_path / "model.nk")
    assert nk.load(tmp_path / "model.nk").predict_set(QUERIES) == model.predict_set(QUERIES)


@pytest.mark.parametrize(("split", "at_least"), [(None, 140), ("groups", 30), ("times", 30)])
def test_a_rare_class_of_a_large_table_gets_rows_that_nothing_was_learned_from(split, at_least):
    rng = np.random.default_rng(0)
    n_rows = 200_000
    hashes = rng.integers(0, 2**63, n_rows).astype(np.uint64)
    is_rare = np.arange(n_rows) < 200
    keys = rng.integers(0, n_rows // 2, n_rows)
    groups = keys if split == "groups" else None
    times = keys if split == "times" else None
    sample, folds, *_ = make_cv_plan(hashes, is_rare * 1.0, np.ones(n_rows), False, groups, times)
    by_fold = [np.append(fold.validation_rows, fold.calibration_rows) for fold in folds]
    all_scored = np.concatenate(by_fold)
    assert len(set(all_scored)) == len(all_scored) <= 6200
    assert is_rare[all_scored].sum() >= at_least
    for scored, fold in zip(by_fold, folds, strict=True):
        assert not np.isin(scored, sample[fold.is_train]).any()
        if split:
            assert not np.isin(keys[scored], keys[fold.searched_rows]).any()
            assert not np.isin(keys[scored], keys[sample[fold.is_train]]).any()
