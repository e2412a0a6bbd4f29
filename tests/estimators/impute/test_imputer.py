"""`KNNImputer` on numbers, against a plain loop and against scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from sklearn import impute

import nearkin as nk
from nearkin.estimators.impute import donors
from nearkin.estimators.impute.donors import Donors
from nearkin.index.core.frozen import FrozenIndex


def with_gaps(rows, share, seed=0):
    return np.where(np.random.default_rng(seed).random(rows.shape) < share, np.nan, rows)


def filled_by_a_loop(rows, queries, k):
    """Take the mean of the k nearest donors, in which the rows that tie share their places."""
    filled = queries.copy()
    for query, column in np.argwhere(np.isnan(queries)):
        donors = rows[~np.isnan(rows[:, column])]
        squares = (donors - queries[query]) ** 2
        n_shared = (squares >= 0).sum(axis=1)
        if n_shared.any():
            donors, squares, n_shared = (one[n_shared > 0] for one in (donors, squares, n_shared))
            distances = np.sqrt(np.nansum(squares, axis=1) * (rows.shape[1] / n_shared))
            n_places = min(k, len(donors))
            last = np.sort(distances)[n_places - 1]
            share = (n_places - (distances < last).sum()) / (distances == last).sum()
            weights = (distances < last) + share * (distances == last)
        else:
            weights = None
        filled[query, column] = np.average(donors[:, column], weights=weights)
    return filled


@pytest.mark.parametrize("weights", ["uniform", "distance", lambda d: 1 / (1 + d)])
@pytest.mark.parametrize(("shape", "share"), [((700, 6), 0.1), ((60, 40), 0.5), ((8, 3), 0.2)])
def test_it_equals_scikit_learns_where_nothing_ties(weights, shape, share):
    rows = with_gaps(np.random.default_rng(0).normal(size=shape), share)
    ours, theirs = (
        cls(weights=weights, add_indicator=True).fit_transform(rows)
        for cls in (nk.KNNImputer, impute.KNNImputer)
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-7, atol=1e-8)


@pytest.mark.parametrize("k", [1, 4, 30])
@pytest.mark.parametrize(("n_rows", "share"), [(12, 0.5), (300, 0.7), (2500, 0.2)])
def test_ties_share_their_weight_whatever_the_order_of_the_rows(k, n_rows, share):
    rng = np.random.default_rng(k)
    rows = with_gaps(rng.integers(0, 5, (n_rows, 4)), share)
    queries = np.vstack([rows[:60], with_gaps(rng.integers(0, 5, (60, 4)), 0.6)])
    filled = nk.KNNImputer(n_neighbors=k).fit(rows).transform(queries)
    np.testing.assert_allclose(filled, filled_by_a_loop(rows, queries, k), atol=1e-12)
    shuffled = nk.KNNImputer(n_neighbors=k).fit(rng.permutation(rows)).transform(queries)
    np.testing.assert_allclose(shuffled, filled, rtol=1e-15)


def test_donors_are_found_where_no_near_row_has_the_column():
    rows = np.random.default_rng(0).normal(size=(900, 4))
    rows[rows[:, 0] > -1, 1] = np.nan
    rows[3:, 2] = np.nan
    rows[:40, [0, 1, 2]], rows[40:, 3] = np.nan, np.nan  # Two sets with no column in common.
    rows[50:53, 2] = 1, 2, 6
    filled = nk.KNNImputer().fit_transform(rows)
    np.testing.assert_allclose(filled[::7], filled_by_a_loop(rows, rows[::7], 5), atol=1e-12)


def stacked_surveys(n_rows, n_shared):
    """Give two halves with two columns each of their own, and some of 0 and 1 in common."""
    rng = np.random.default_rng(0)
    rows = np.c_[rng.normal(size=(n_rows, 4)), rng.integers(0, 2, (n_rows, n_shared))]
    rows[::2, :2] = rows[1::2, 2:4] = np.nan
    return rows


@pytest.mark.parametrize("n_shared", [0, 2])
@pytest.mark.parametrize("weights", ["uniform", "distance"])
@pytest.mark.parametrize("metric", ["nan_euclidean", "gower"])
def test_stacked_tables_are_filled_as_by_a_search_for_each_row(
    monkeypatch, metric, weights, n_shared
):
    rows = with_gaps(stacked_surveys(300, n_shared), 0.05)
    model = nk.KNNImputer(metric=metric, weights=weights).fit(rows)
    filled = model.transform(rows)[:40]
    if (metric, weights) == ("nan_euclidean", "uniform"):
        np.testing.assert_allclose(filled, filled_by_a_loop(rows, rows[:40], 5), atol=1e-12)
    monkeypatch.setattr(Donors, "_from_coarse_queries", lambda *_: ())
    np.testing.assert_allclose(filled, model.transform(rows[:40]), atol=1e-12)


@pytest.mark.parametrize("n_shared", [0, 2])
@pytest.mark.parametrize("metric", ["nan_euclidean", "gower"])
def test_stacked_tables_take_a_search_for_each_combination_of_shared_values(
    monkeypatch, metric, n_shared
):
    model = nk.KNNImputer(metric=metric).fit(rows := stacked_surveys(1000, n_shared))
    counts, search = [], FrozenIndex.neighborhoods

    def counting(self, queries, *arguments, **keywords):
        counts.append(len(queries))
        return search(self, queries, *arguments, **keywords)

    monkeypatch.setattr(FrozenIndex, "neighborhoods", counting)
    model.transform(rows)
    assert counts == [2**n_shared] * 4


def test_the_other_queries_decide_no_tie_among_stacked_tables():
    rng = np.random.default_rng(0)
    rows = np.insert(stacked_surveys(600, 0), [2, 2, 2], rng.integers(1, 4, (600, 3)) / 10, axis=1)
    rows[::2, 2:5] = rng.choice([0.1, 0.3], (300, 3))  # 0.2 is halfway, up to rounding.
    model = nk.KNNImputer(metric="gower").fit(rows)
    alone = np.vstack([model.transform(row[None]) for row in rows[:20]])
    np.testing.assert_array_equal(model.transform(rows)[:20], alone)


@pytest.mark.parametrize("metric", ["nan_euclidean", "gower"])
@pytest.mark.parametrize(
    ("shares", "weights"), [(0.4, "uniform"), (0.7, "distance"), ([0.99, 0.9, 0.2, 0], "uniform")]
)
def test_projected_indexes_give_the_bits_of_the_whole_one(monkeypatch, metric, shares, weights):
    rng = np.random.default_rng(0)
    rows = np.c_[rng.normal(size=(2600, 2)), rng.integers(0, 4, (2600, 2))]
    rows = with_gaps(rows, np.array(shares))
    kinds = {3: "category"} if metric == "gower" else None
    model = nk.KNNImputer(metric=metric, weights=weights, kinds=kinds).fit(rows)
    sizes, project = [], Donors._projected_index

    def counting(*arguments):
        sizes.append((index := project(*arguments)).n_rows)
        return index

    monkeypatch.setattr(Donors, "_projected_index", counting)
    monkeypatch.setattr(donors, "_MIN_PATTERN_QUERIES", 4)
    monkeypatch.setattr(donors, "_INDEX_OVERHEAD_ROWS", -len(rows))
    filled = model.transform(rows)[:300]
    assert len(sizes) >= 2
    monkeypatch.setattr(donors, "_MIN_PATTERN_QUERIES", np.inf)
    np.testing.assert_array_equal(filled, model.transform(rows[:300]))
    if (metric, weights) == ("nan_euclidean", "uniform"):
        np.testing.assert_allclose(filled[:60], filled_by_a_loop(rows, rows[:60], 5), atol=1e-12)


def test_a_function_sees_the_marker_and_may_give_nan():
    def first_column(query, row, missing_values):
        assert missing_values == -1
        return np.nan if missing_values in (query[0], row[0]) else abs(query[0] - row[0])

    rows = [[0, 10], [-1, 500], [5, 30], [1, -1]]
    model = nk.KNNImputer(missing_values=-1, n_neighbors=1, metric=first_column)
    assert model.fit_transform(rows).tolist() == [[0, 10], [2, 500], [5, 30], [1, 10]]


def test_only_copy_false_writes_to_the_rows_and_fit_keeps_its_own():
    rows = np.array([[1, 10], [2, np.nan], [3, 30]], np.float32)
    assert nk.KNNImputer().fit_transform(rows).dtype == np.float32
    assert np.isnan(rows[1, 1])
    model = nk.KNNImputer(copy=False).fit(rows)
    assert model.transform(rows) is rows
    assert rows[1, 1] == 20
    rows[:] = 0
    assert model.transform([[2, np.nan]]).tolist() == [[2, 20]]


def test_a_masked_cell_is_a_gap():
    rows = np.ma.masked_equal([[1, 2], [2, 99], [3, 4]], 99)
    assert nk.KNNImputer().fit_transform(rows)[1, 1] == 3


@pytest.mark.parametrize("marker", [np.nan, None, pd.NA])
def test_a_frame_of_numbers_is_treated_as_scikit_learn_treats_it(marker):
    frame = pd.DataFrame(with_gaps(np.random.default_rng(0).normal(size=(40, 3)) * [1, 99, 5], 0.1))
    frame = frame.add_prefix("x").astype({"x0": "Float64"}).assign(flag=True, empty=None)
    ours, theirs = nk.KNNImputer(missing_values=marker), impute.KNNImputer()
    np.testing.assert_allclose(ours.fit_transform(frame), theirs.fit_transform(frame))
    frames = (one.set_output(transform="pandas").transform(frame) for one in (ours, theirs))
    pd.testing.assert_frame_equal(*frames)


@pytest.mark.parametrize(
    "arguments",
    [{"n_neighbors": 0}, {"weights": "rank"}, {"metric": "cosine"}, {"missing_values": "?"}],
    ids=str,
)
def test_a_bad_argument_is_named(arguments):
    with pytest.raises(ValueError, match=f"^{next(iter(arguments))} must be"):
        nk.KNNImputer(**arguments).fit([[1, 2]])
