"""The cross-validation of tuning."""

import numpy as np

from nearkin.auto.folds import make_cv_plan

N_ROWS = 90_000
TIMES = np.random.default_rng(1).integers(0, 50, N_ROWS)


def plan_by_time():
    hashes = np.random.default_rng(0).integers(0, 2**63, N_ROWS).astype(np.uint64)
    return make_cv_plan(hashes, np.zeros(N_ROWS), np.ones(N_ROWS), True, groups=None, times=TIMES)


def test_a_large_table_is_sampled_without_replacement():
    sample = plan_by_time().sample
    assert len(set(sample)) == len(sample) == 40_000


def test_by_time_the_validation_rows_are_later_than_all_that_predict_them():
    sample, (fold,) = plan_by_time()
    last_trained = TIMES[sample[fold.is_train]].max()
    assert TIMES[fold.searched_rows].max() == last_trained
    assert TIMES[fold.validation_rows].min() > last_trained
