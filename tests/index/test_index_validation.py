"""Input that an index could misread: columns in another order, masks, long integers and dates."""

import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

import nearkin as nk

FRAMES = [pd.DataFrame, pl.DataFrame, pa.table]
LONG = 2**63 + 1


def reloaded(index, tmp_path):
    nk.save(index, tmp_path / "index.nk")
    return [index, nk.load(tmp_path / "index.nk"), pickle.loads(pickle.dumps(index))]


@pytest.mark.parametrize("frame", FRAMES)
def test_columns_are_matched_by_name(frame, tmp_path):
    for index in reloaded(nk.Index(frame({"a": [1, 2], "b": [2, 1]})), tmp_path):
        query = frame({"note": ["x"], "B": [2], "a": [1]})
        assert index.search(query, 1)[1].tolist() == [[0]]
        assert index.within(query, 0)[1][0].tolist() == [0]
        index.add(frame({"b": [7], "a": [5]}))
        np.testing.assert_array_equal(index.search([[5, 7]], 1), [[[0]], [[2]]])
        with pytest.raises(ValueError, match="'b' is missing"):
            index.search(frame({"a": [1], "c": [2]}), 1)


def test_a_frame_without_names_is_matched_by_position():
    index = nk.Index(pd.DataFrame({"a": [1, 2], "b": [2, 1]}))
    assert index.search(pd.DataFrame([[2, 1]]), 1)[1].tolist() == [[1]]


def test_one_column_cannot_stand_for_two():
    with pytest.raises(ValueError, match="'A' is missing"):
        nk.Index(pd.DataFrame({"a": [1], "A": [2]})).search(pd.DataFrame({"a": [1]}), 1)


@pytest.mark.parametrize("mask", [[0, 0, 1, 1], [1, 1, 1, 1], pd.Series([0, 1, 0, 0])])
def test_a_mask_of_integers_is_refused(mask):
    index = nk.Index([[0], [1], [2], [3]])
    with pytest.raises(ValueError, match="booleans"):
        index.search([[0]], 1, allow=mask)
    with pytest.raises(ValueError, match="booleans"):
        index.remove(mask)
    assert index.search([[3]], 1, allow=[0, 1])[1].tolist() == [[1]]


@pytest.mark.parametrize(
    "rows",
    [
        [[0, 1], [0, LONG]],
        [[0.5, -1], [0.5, LONG]],
        np.array([[0, 1], [0, 2**53 + 1]]),
        np.array([[0, 1], [0, -(2**70) - 1]], object),
        sparse.csr_array(np.array([[0, 1], [0, LONG]], np.uint64)),
        *(frame({"a": [0.5, 0.5], "b": [1, 2**62 + 1]}) for frame in FRAMES),
    ],
    ids=range(8),
)
def test_an_integer_that_a_float_would_round_is_named(rows):
    with pytest.raises(ValueError, match=r"row 1, column 1.*more digits"):
        nk.Index(rows)
    with pytest.raises(ValueError, match=r"row 1, column 1.*more digits"):
        nk.Index([[0, 0]]).search(rows, 1)


def test_large_numbers_that_lose_nothing_are_taken():
    assert nk.Index([[2**63], [1e30]]).search([[2**62]], 1)[0].tolist() == [[2.0**62]]
    with pytest.raises(ValueError, match="more digits"):
        nk.Index(pd.DataFrame({"word": ["x"], "b": [2**62 + 1]}), "gower")


@pytest.mark.parametrize("frame", FRAMES)
def test_gower_measures_dates_and_durations(frame, tmp_path):
    days = [datetime.datetime(2024, 1, day) for day in (1, 3, 11)]
    waits = [datetime.timedelta(hours=hours) for hours in (0, 1, 4)]
    rows = frame({"day": [*days, None], "wait": [*waits, waits[2]]})
    for index in reloaded(nk.Index(rows, "gower"), tmp_path):
        for day in days[0], days[0].date(), "2024-01-01":
            distances, _ = index.search(frame({"day": [day], "wait": waits[:1]}), 4)
            np.testing.assert_allclose(distances, [[0, (0.2 + 0.25) / 2, 1, 1]])
    (why,) = nk.KNeighborsRegressor(1, metric="gower").fit(rows, [1, 2, 3, 4]).explain(rows[:1])
    assert why.rows["day"][0] == np.datetime64("2024-01-01")


@pytest.mark.parametrize(
    ("fitted", "asked"),
    [
        ([1, 2, 3], ["2"]),
        ([1.0, 2.0, None], ["2.0"]),
        (["1", "2", "3"], [2]),
        (["1", "2", "x"], [2.0]),
        ([False, True, False], ["True"]),
        ([1, "2", 2], ["2"]),
    ],
)
def test_gower_matches_a_category_as_a_number_or_as_text(fitted, asked, tmp_path):
    index = nk.Index(pd.DataFrame({"c": fitted}), "gower", {"categorical": ["c"]})
    for one in reloaded(index, tmp_path):
        for query in pd.DataFrame({"c": asked}), np.array([asked]):
            np.testing.assert_array_equal(one.search(query, 1), [[[0]], [[1]]])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("copy", [False, True])
def test_a_large_matrix_is_checked_and_copied_in_one_pass(dtype, copy):
    rows = np.random.default_rng(0).random((9001, 131)).astype(dtype)
    np.testing.assert_array_equal(nk.Index(rows, copy=copy).get(np.arange(9001)), rows)
    for value, word in (np.nan, "NaN"), (-np.inf, "infinity"):
        rows[-1, -1] = value
        with pytest.raises(ValueError, match=f"{word} in row 9000, column 130"):
            nk.Index(rows, copy=copy)
