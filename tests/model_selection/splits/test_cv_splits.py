"""`TimeSplit` keeps older rows before newer ones."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import nearkin as nk


@pytest.mark.parametrize("seed", range(20))
def test_equal_times_never_straddle_a_cut(seed):
    rng = np.random.default_rng(seed)
    times = np.concatenate([[0, 1, 2], rng.zipf(1.3, 200) % rng.integers(3, 60)])
    train, validation, test = nk.TimeSplit(times).parts()
    assert times[train].max() < times[validation].min()
    assert times[validation].max() < times[test].min()
    assert sorted([*train, *validation, *test]) == list(range(len(times)))


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame])
def test_times_by_column_name_are_read_as_dates(make):
    frame = make({"day": ["13/02/2024", "01/03/2023", "02/01/2024", "20/12/2023", "05/01/2024"]})
    assert [part.tolist() for part in nk.TimeSplit("day").parts(frame)] == [[1, 2, 3], [4], [0]]


def test_too_few_different_times_are_refused():
    with pytest.raises(ValueError, match="2 different times"):
        nk.TimeSplit([1, 1, 2, 2]).parts()


def test_a_missing_time_is_refused():
    with pytest.raises(ValueError, match="row 1"):
        nk.TimeSplit([1, np.nan, 2, 3]).parts()
