"""The cross-validation of tuning."""

import numpy as np

import nearkin as nk
from nearkin.auto.tuning import tuner
from nearkin.auto.tuning.folds import make_cv_plan

N_ROWS = 90_000
TIMES = np.random.default_rng(1).integers(0, 50, N_ROWS)


def plan_by_time():
    hashes = np.random.default_rng(0).integers(0, 2**63, N_ROWS).astype(np.uint64)
    return make_cv_plan(hashes, np.zeros(N_ROWS), np.ones(N_ROWS), True, groups=None, times=TIMES)


def test_a_large_table_is_sampled_without_replacement():
    sample = plan_by_time().sample
    assert len(set(sample)) == len(sample) == 40_000


def test_by_time_the_validation_rows_are_later_than_all_that_predict_them():
    sample, folds, *_ = plan_by_time()
    assert len(folds) == 3
    for fold in folds:
        last_trained = TIMES[sample[fold.is_train]].max()
        assert TIMES[fold.searched_rows].max() == last_trained
        assert TIMES[fold.validation_rows].min() > last_trained


def test_by_time_and_group_the_validation_rows_are_later_and_of_other_groups():
    groups = np.arange(N_ROWS) % 97
    hashes = np.arange(N_ROWS, dtype=np.uint64)
    sample, folds, *_ = make_cv_plan(hashes, np.zeros(N_ROWS), np.ones(N_ROWS), True, groups, TIMES)
    assert len(folds) == 3
    for fold in folds:
        for learned in sample[fold.is_train], fold.searched_rows:
            assert TIMES[fold.validation_rows].min() > TIMES[learned].max()
            assert not np.isin(groups[fold.validation_rows], groups[learned]).any()


def test_far_out_is_not_calibrated_on_the_unsampled_rows_of_a_held_out_group(monkeypatch):
    monkeypatch.setattr(tuner, "sample_size", lambda *_: 200)
    rng = np.random.default_rng(0)
    words = rng.integers(0, 30, (100, 6))
    rows = [{"text": " ".join(f"w{one}" for one in own), "size": rng.random()} for own in words]
    y = rng.normal(size=30)[words].sum(axis=1)
    groups = np.arange(500) % 100  # The rows of a group are identical.
    model = nk.AutoRegressor(kinds={"text": "text"})
    model.fit([rows[group] for group in groups], y[groups], groups=groups)
    (ensemble,) = model._output().cases.values()
    assert ensemble.conformal_scores.held_out_nn_distances.min() > 0
