"""Search under dynamic time warping equals the oracle, for series of any lengths."""

import math
import pickle

import dtw_oracle
import numpy as np
import oracle
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from dtw_oracle import padded, walks

import nearkin as nk
from nearkin.algorithms.brute.dtw_bounds import empty_envelopes, envelope_buffer, fill_envelope
from nearkin.metrics import make_space
from nearkin.metrics.dtw import warping_path

WINDOWS = [None, 0, 1, 3, 0.1, 0.29, 1.0, 100]
RNG = np.random.default_rng(0)
ROWS, QUERIES = walks(RNG, 90, 5, 20), walks(RNG, 12, 2, 30)
MATRIX = dtw_oracle.distances(QUERIES, ROWS, 2)


def all_paths(n, m):
    if (n, m) == (1, 1):
        return [[(0, 0)]]
    shorter = [(a, b) for a, b in [(n - 1, m), (n, m - 1), (n - 1, m - 1)] if a and b]
    return [[*path, (n - 1, m - 1)] for a, b in shorter for path in all_paths(a, b)]


@pytest.mark.parametrize("window", [None, 0, 1, 0.4])
def test_the_oracle_finds_the_cheapest_of_all_paths(window):
    series = walks(np.random.default_rng(1), 7, 1, 5)
    for (query, row), distance in np.ndenumerate(dtw_oracle.distances(series, series, window)):
        a, b = series[query], series[row]
        steps = dtw_oracle.radius(window, max(len(a), len(b)))
        costs = [
            sum((a[i] - b[j]) ** 2 for i, j in path)
            for path in all_paths(len(a), len(b))
            if all(dtw_oracle.is_in_band(i, j, len(a), len(b), steps) for i, j in path)
        ]
        assert distance == pytest.approx(math.sqrt(min(costs)), rel=1e-14)


@pytest.mark.simd
@pytest.mark.parametrize("window", WINDOWS)
def test_search_equals_the_oracle(window):
    rng = np.random.default_rng(WINDOWS.index(window))
    # The rows, and the least and most steps of a row and of a query.
    for n_rows, row_steps, query_steps in [
        (1, (1, 1), (1, 3)),
        (17, (1, 9), (1, 12)),
        (70, (24, 24), (24, 24)),
        (40, (71, 71), (70, 71)),
        (300, (9, 9), (9, 9)),
        (600, (3, 18), (2, 25)),
    ]:
        rows, queries = walks(rng, n_rows, *row_steps), walks(rng, 5, *query_steps)
        queries[0] = rows[-1]
        matrix = dtw_oracle.distances(queries, rows, window)
        index = nk.Index(padded(rows), "dtw", {"window": window})
        for k in {min(k, n_rows) for k in (1, 3, 16, 17, 280)}:
            oracle.assert_nearest(index.search(padded(queries), k), matrix, k)
        radii = np.sort(matrix)[:, n_rows // 9]
        oracle.assert_within(index.within(queries, radii), matrix, radii)
        index.remove(np.arange(1, n_rows, 3))
        oracle.assert_nearest(index.search(queries, 1), matrix[:, index.ids], 1, index.ids)


@pytest.mark.parametrize("window", [0, 0.1, None])
def test_bounds_that_are_tight_lose_no_row(window):
    """For nearly flat queries, both LB_Keogh and the path without warping are the distance."""
    rng = np.random.default_rng(2)
    values = 1 + rng.random(70)
    rows = np.array([rng.permutation(values) for _ in range(100)])
    queries = np.repeat(rng.random((9, 1)), 70, axis=1)
    matrix = dtw_oracle.distances(queries, rows, window)
    assert 0 < np.ptp(matrix[0]) < 1e-13
    index = nk.Index(rows, "dtw", {"window": window})
    oracle.assert_nearest(index.search(queries, 2), matrix, 2)
    oracle.assert_within(index.within(queries, matrix.min(axis=1)), matrix, matrix.min(axis=1))


@pytest.mark.parametrize(("low", "high"), [(0, 0), (-1, 1), (-3, 9), (-20, 2), (-999, 999)])
def test_the_envelope_holds_the_extremes_within_the_band(low, high):
    query = np.random.default_rng(3).normal(size=25)
    query.flags.writeable = False
    (envelope,) = empty_envelopes(1, 21)
    fill_envelope(query, low, high, 21, envelope_buffer(21, 25), envelope)
    parts = [query[:1], *(query[max(i + low, 0) : i + high + 1] for i in range(1, 21))]
    np.testing.assert_array_equal(envelope[:, :21].T, [[one.max(), one.min()] for one in parts])


def test_a_window_of_0_is_euclidean_distance():
    rows = np.random.default_rng(4).normal(size=(50, 30))
    found = nk.Index(rows, "dtw", {"window": 0}).search(rows, 9)
    oracle.assert_nearest(found, oracle.distances(rows, rows), 9)


def test_a_share_is_not_rounded_down_by_its_binary_form():
    spikes = np.eye(100)[[10, 39, 40]]
    distances, _ = nk.Index(spikes[1:], "dtw", {"window": 0.29}).search(spikes[0], 2)
    assert distances.tolist() == [0, math.sqrt(2)]


@pytest.mark.parametrize("power", [-1000, -530, -451, 480])
def test_series_of_any_scale(power):
    rows, queries = ([one * 2.0**power for one in part] for part in (ROWS, QUERIES))
    found = nk.Index(rows, "dtw", {"window": 2}).search(queries, 4)
    oracle.assert_nearest(found, MATRIX * 2.0**power, 4)


def test_float32_rows_and_many_queries_on_threads():
    rng = np.random.default_rng(5)
    rows = [one.astype(np.float32) for one in walks(rng, 200, 10, 12)]
    queries = walks(rng, 600, 11, 11)
    index = nk.Index(rows, "dtw", {"window": 1}, n_jobs=2)
    assert index.get(0).dtype == np.float32
    oracle.assert_nearest(index.search(queries, 3), dtw_oracle.distances(queries, rows, 1), 3)


def test_single_queries_of_any_length_again_and_again():
    index = nk.Index(ROWS, "dtw", {"window": 2})
    for _ in range(5):  # Later calls are prepared.
        for query, row in zip(QUERIES, MATRIX, strict=True):
            for given in query, query.tolist(), padded([query, ROWS[0], np.zeros(20)])[0]:
                oracle.assert_nearest([one[None] for one in index.search(given, 3)], row[None], 3)
            oracle.assert_within(index.within([query], row[0]), row[None], row[0])
    for bad, message in (
        (np.r_[1, np.nan, np.ones(18)], "column 1"),
        (np.full(20, np.nan), "no val"),
    ):
        with pytest.raises(ValueError, match=message):
            index.search(bad, 3)


@pytest.mark.parametrize("share", [0.05, 0.7])
def test_filters(share):
    allow = np.random.default_rng(6).random(MATRIX.shape) < share
    allow[:, :2] = True
    tags = np.arange(90) % 4
    index = nk.Index(ROWS, "dtw", {"window": 2}, tags=tags)
    query_tags = np.arange(12) % 4
    for arguments, is_allowed in [
        ({"allow": allow}, allow),
        ({"allow": allow[0]}, allow[0]),
        ({"tags": query_tags}, tags == query_tags[:, None]),
    ] * 2:
        matrix = np.where(is_allowed, MATRIX, np.inf)
        oracle.assert_nearest(index.search(QUERIES, 2, **arguments), matrix, 2)
        oracle.assert_within(index.within(QUERIES, 6.0, **arguments), matrix, 6.0)


def test_longer_and_shorter_series_are_added_and_saved(tmp_path):
    order = np.argsort(list(map(len, ROWS)), kind="stable")
    rows, matrix = [ROWS[at] for at in order], MATRIX[:, order]
    tags = np.arange(90) % 2
    index = nk.Index(rows[:30], "dtw", {"window": 2}, tags=tags[:30])
    for first in 30, 50, 70:
        for _ in range(12):  # This gives the tag a copy of its rows, which edits keep up.
            index.search(QUERIES, 1, tags=1)
        index.add(rows[first : first + 20], tags=tags[first : first + 20])
    index.remove([89])
    index.update([3, 5], [QUERIES[0], np.zeros(40)])
    index.update(5, rows[5])
    matrix[:, 3] = dtw_oracle.distances(QUERIES, QUERIES[:1], 2)[:, 0]
    matrix[:, 89] = np.inf
    np.testing.assert_array_equal(index.get(5), padded(rows[:89] + QUERIES[:1])[5])
    nk.save(index, tmp_path / "series.nk")
    for one in index, nk.load(tmp_path / "series.nk"), pickle.loads(pickle.dumps(index)):
        assert one.metric_params == {"window": 2}
        oracle.assert_nearest(one.search(QUERIES, 20), matrix, 20)
        oracle.assert_nearest(one.search(QUERIES, 5, tags=1), np.where(tags, matrix, np.inf), 5)
        assert one.add([1.0], tags=[0]).tolist() == [90]


def test_an_index_narrows_again_when_its_long_series_is_gone(tmp_path):
    width, long = max(map(len, ROWS)), np.arange(2000.0)
    index = nk.Index(ROWS, "dtw", {"window": 2})
    first, second = index.add([long, long[:500]])
    index.remove([first])
    assert index.n_features == 500
    index.update(second, long[:300])
    assert index.n_features == 300
    index.remove([second])
    nk.save(index, tmp_path / "series.nk")
    for one in index, nk.load(tmp_path / "series.nk"):
        assert one.n_features == width
        oracle.assert_nearest(one.search(QUERIES, 20), MATRIX, 20)
        assert one.add([1.0]).tolist() == [92]


def test_padding_that_no_row_needs_is_not_saved(tmp_path):
    frame = pd.DataFrame(padded([*ROWS, np.zeros(2000)])[:-1]).add_prefix("t")
    model = nk.KNeighborsRegressor(metric="dtw").fit(frame, np.arange(90))
    nk.save(model, tmp_path / "model.nk")
    assert (tmp_path / "model.nk").stat().st_size < frame.to_numpy().nbytes / 10
    assert (
        nk.load(tmp_path / "model.nk").predict(frame[:3]).tolist()
        == model.predict(frame[:3]).tolist()
    )
    nk.save(nk.Index(frame, "dtw"), tmp_path / "series.nk")
    assert nk.load(tmp_path / "series.nk").search(frame[:3], 1)[1].tolist() == [[0], [1], [2]]


def test_many_identical_series_in_several_segments():
    picks = np.random.default_rng(7).integers(0, 90, 3000)
    index = nk.Index(padded(ROWS)[picks[:2900]], "dtw", {"window": 2})
    index.add([ROWS[at] for at in picks[2900:]])
    oracle.assert_nearest(index.search(QUERIES, 70), MATRIX[:, picks], 70)


@pytest.mark.parametrize(
    "container",
    [
        lambda series: [one.tolist() for one in series],
        lambda series: np.fromiter(series, object),
        lambda series: [one[None] for one in series],
        lambda series: padded(series)[:, None],
        lambda series: padded(series)[:, :, None],
        lambda series: np.ma.masked_invalid(padded(series)),
        lambda series: pd.DataFrame(padded(series)),
        pd.Series,
        lambda series: pl.Series([one.tolist() for one in series]),
        lambda series: pa.chunked_array([series]),
        lambda series: pd.DataFrame({"dim_0": list(map(pd.Series, series))}),
        lambda series: pd.DataFrame({0: series}),
        lambda series: pl.DataFrame({"steps": [one.tolist() for one in series]}),
        lambda series: pa.table({"steps": series}),
        lambda series: np.fromiter(series, object)[:, None],
    ],
)
def test_series_come_in_many_containers(container):
    index = nk.Index(container(ROWS), "dtw", {"window": 2})
    oracle.assert_nearest(index.search(container(QUERIES), 3), MATRIX, 3)


def test_named_columns_are_matched_and_none_is_dropped(tmp_path):
    frame = pd.DataFrame({"a": [0, 3], "b": [1, 2]})
    index = nk.Index(frame, "dtw")
    index.add([[7, 7, 7]])
    nk.save(index, tmp_path / "series.nk")
    index = nk.load(tmp_path / "series.nk")
    assert index.search(frame[["b", "a"]], 1)[0].tolist() == [[0], [0]]
    with pytest.raises(ValueError, match="3 columns, and the index was built on 2"):
        index.search(frame.assign(c=5), 1)


@pytest.mark.parametrize(
    ("series", "message"),
    [
        ([[1, 2, 3], [1, np.nan, 3]], "NaN in row 1, column 1 of (X|Q|rows), before the end"),
        ([[1, 2], [None, 2, 3]], "NaN in row 1, column 0"),
        ([[1, 2], []], "row 1 of (X|Q|rows) has no values"),
        ([[1], [2, np.inf]], "infinity in row 1, column 1"),
        ([[1], [2, 1e200]], r"beyond 1e\+150"),
        ([[1], [2, "b"]], "'b' in row 1, column 1"),
        ([[1], [2, 2**60 + 1]], "row 1, column 1 of .*more digits"),
        ([[1], 2], r"shape \(\) in row 1"),
        ([[1j], [1, 2]], "row 0, column 0"),
        (np.zeros((3, 2, 5)), "one number at each step"),
        (pd.DataFrame({0: ROWS, 1: ROWS}), "2 columns, and 2 with a series in each cell"),
    ],
)
def test_bad_series_are_refused(series, message):
    index = nk.Index([[0, 1]], "dtw")
    for call in lambda X: nk.Index(X, "dtw"), lambda Q: index.search(Q, 1), index.add:
        with pytest.raises(ValueError, match=message):
            call(series)
    assert (len(index), index.n_features) == (1, 2)


@pytest.mark.parametrize("window", [-1, 1.5, -0.1, np.nan, True, "10%", [1, 2]])
def test_bad_windows_are_refused(window):
    with pytest.raises(ValueError, match=r"metric_params\['window'\] must be"):
        nk.Index(ROWS, "dtw", {"window": window})


@pytest.mark.parametrize("algorithm", ["kd_tree", "va_file", "graph"])
def test_algorithms_that_need_a_norm_refuse(algorithm):
    with pytest.raises(ValueError, match="cannot search"):
        nk.Index(ROWS, "dtw", algorithm=algorithm, recall=0.9 if algorithm == "graph" else 1)


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("scale", [1.0, 2.0**-700])
def test_the_warping_path_stays_in_the_band_and_sums_to_the_distance(window, scale):
    space = make_space("dtw", {"window": window})
    series = [*QUERIES[:5], np.ones(1)]
    for (query, row), distance in np.ndenumerate(dtw_oracle.distances(series, series, window)):
        a, b = series[query], series[row]
        path = warping_path(space.window, a * scale, b * scale)
        assert path[[0, -1]].tolist() == [[0, 0], [len(a) - 1, len(b) - 1]]
        assert set(map(tuple, np.diff(path, axis=0))) <= {(0, 1), (1, 0), (1, 1)}
        steps = dtw_oracle.radius(window, max(len(a), len(b)))
        assert dtw_oracle.is_in_band(*path.T, len(a), len(b), steps).all()
        assert np.sqrt(np.cumsum((a[path[:, 0]] - b[path[:, 1]]) ** 2)[-1]) == distance
