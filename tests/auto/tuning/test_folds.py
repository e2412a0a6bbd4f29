"""The cross-validation of tuning."""

import numpy as np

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
