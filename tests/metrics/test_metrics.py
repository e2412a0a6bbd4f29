"""Each metric means what it does in SciPy and scikit-learn, under every algorithm that takes it."""

import decimal

import numba
import numpy as np
import oracle
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from samples import SHAPES, rows_and_queries
from scipy.spatial.distance import cdist
from sklearn.metrics import DistanceMetric, pairwise_distances
from sklearn.neighbors import VALID_METRICS

import nearkin as nk
from nearkin.metrics import METRIC_NAMES, make_space

REDUCED = ["correlation", "sqeuclidean", "seuclidean", "mahalanobis", "minkowski", "haversine"]
OTHERS = ["canberra", "braycurtis", "nan_euclidean", "gower", "hamming", *oracle.SET_METRICS]


def case(rng, metric, shape, n_rows, n_queries):
    n_columns = 2 if metric == "haversine" else int(rng.choice([1, 3, 8, 9, 17, 33]))
    rows, queries = rows_and_queries(rng, shape, n_rows, n_queries, n_columns)
    weights = rng.random(n_columns) + 0.1
    factor = rng.normal(size=(n_columns, rng.integers(1, 2 * n_columns + 1)))
    if metric == "haversine":
        rows, queries = np.sin(rows) * [np.pi / 2, np.pi], np.sin(queries) * [np.pi / 2, np.pi]
    if metric in oracle.SET_METRICS or (metric == "hamming" and shape != "grid"):
        rows, queries = 1.0 * (rows > np.median(rows)), 1.0 * (queries > np.median(rows))
        queries[0] *= 2
    if metric in ("nan_euclidean", "gower"):
        rows[rng.random(rows.shape) < 0.3] = queries[rng.random(queries.shape) < 0.3] = np.nan
    parameters = {
        "seuclidean": {"V": weights},
        "mahalanobis": {"VI": factor @ factor.T},
        "minkowski": {
            "p": float(rng.choice([0.5, 1, 3])),
            "w": weights * (np.arange(n_columns) != 2),
        },
        "gower": {"ranges": weights, "w": weights[::-1].copy(), "categorical": [0]},
    }
    return rows, queries, parameters.get(metric, {})


def each_algorithm():
    for metric in REDUCED + OTHERS:
        for algorithm in [
            "brute",
            "ball_tree",
            *(["kd_tree", "va_file"] if metric in REDUCED else []),
            *(["kd_tree"] if metric in OTHERS[:5] else []),
        ]:
            is_simd_case = (metric, algorithm) in [
                ("hamming", "brute"),
                ("mahalanobis", "kd_tree"),
                ("gower", "brute"),
            ]
            if algorithm != "ball_tree" or metric not in ("rogerstanimoto", "sokalsneath"):
                yield pytest.param(
                    metric, algorithm, marks=[pytest.mark.simd] if is_simd_case else []
                )


@pytest.mark.parametrize(("metric", "algorithm"), list(each_algorithm()))
def test_search_equals_the_oracle(metric, algorithm):
    rng = np.random.default_rng(0)
    for shape in [*SHAPES] * 2:
        n_rows = int(rng.choice([2, 17, 65, 200, 300]))
        rows, queries, parameters = case(rng, metric, shape, n_rows, int(rng.choice([1, 5, 9])))
        matrix = oracle.distances(queries, rows, metric, **parameters)
        index = nk.Index(rows, metric, parameters, algorithm)
        k = min(int(rng.choice([1, 5, 9, 300])), n_rows)
        oracle.assert_nearest(index.search(queries, k), matrix, k)
        radii = matrix[:, rng.integers(n_rows)]
        oracle.assert_within(index.within(queries, radii), matrix, radii)
        index.remove(np.arange(0, n_rows, 3))
        oracle.assert_nearest(index.search(queries, 1), matrix[:, index.ids], 1, index.ids)


@pytest.mark.parametrize(
    "metric", [*REDUCED, *OTHERS, "euclidean", "manhattan", "chebyshev", "cosine"]
)
def test_the_oracle_agrees_with_scipy_and_scikit_learn(metric):
    rows, queries, parameters = case(np.random.default_rng(5), metric, "gaussian", 40, 8)
    if metric == "gower":
        parameters = {"ranges": np.full(rows.shape[1], 2.0), "categorical": []}
        expected = np.nanmean(np.abs(rows - queries[:, None]), axis=2) / 2
    elif metric in ("haversine", "nan_euclidean", "manhattan"):
        expected = pairwise_distances(queries, rows, metric)
    else:
        kind = bool if metric in oracle.SET_METRICS else float
        expected = cdist(queries.astype(kind), rows.astype(kind), metric, **parameters)
    assert rows.shape[1] > 1
    np.testing.assert_allclose(
        oracle.distances(queries, rows, metric, **parameters), expected, rtol=1e-9, atol=1e-6
    )


def test_every_name_of_scikit_learn_is_known():
    assert {name for names in VALID_METRICS.values() for name in names} <= set(METRIC_NAMES)


@pytest.mark.parametrize(
    "metric", sorted(set(METRIC_NAMES) - {"precomputed", "pyfunc", "russellrao", "inner_product"})
)
def test_a_row_is_at_zero_from_itself_and_no_distance_is_nan(metric):
    rows = np.array([[0.1, 0.7], [0, 0], [0.3, 0.3], [-0.1, -0.7], [1e-200, 0]])
    distances, ids = nk.Index(rows, metric).search(rows, 5)
    expected = {"cosine": [0, 1, 0, 0, 0], "correlation": [0, 1, 1, 0, 0]}.get(metric, [0] * 5)
    assert distances[ids == np.arange(5)[:, None]].tolist() == expected
    assert not np.isnan(distances).any()


@pytest.mark.parametrize("metric", ["seuclidean", "mahalanobis"])
def test_estimated_parameters_are_scipys_and_ignore_row_order(metric):
    rng = np.random.default_rng(1)
    rows = rng.normal(size=(50, 4)) * [1, 1e6, 1e-6, 3]
    index = nk.Index(rows, metric)
    if metric == "seuclidean":
        key = "V"
        expected = rows.var(axis=0, ddof=1)
    else:
        key = "VI"
        expected = np.linalg.inv(np.cov(rows.T))
    np.testing.assert_allclose(index.metric_params[key], expected, rtol=1e-8)
    np.testing.assert_array_equal(
        nk.Index(rng.permutation(rows), metric).metric_params[key], index.metric_params[key]
    )


def test_an_indefinite_matrix_is_searched_pair_by_pair():
    rng = np.random.default_rng(2)
    rows, matrix = rng.normal(size=(80, 4)), rng.normal(size=(4, 4))
    index = nk.Index(rows, "mahalanobis", {"VI": matrix}, "kd_tree")
    assert index.algorithm == "brute"
    oracle.assert_nearest(
        index.search(rows, 30), oracle.distances(rows, rows, "mahalanobis", VI=matrix), 30
    )


TABLE = {
    "age": [20.0, 30.0, None, 60.0],
    "city": ["Oslo", "Rome", "Oslo", None],
    "member": [True, False, True, True],
}


@pytest.mark.parametrize(
    "make",
    [pd.DataFrame, pl.DataFrame, pa.table, lambda table: list(zip(*table.values(), strict=True))],
)
def test_gower_on_a_mixed_table(make):
    index = nk.Index(make(TABLE), "gower")
    distances, ids = index.search(make({"age": [30.0], "city": ["Lima"], "member": [True]}), 4)
    assert ids.tolist() == [[3, 0, 2, 1]]
    np.testing.assert_allclose(distances[0], [0.75 / 2, 1.25 / 3, 1 / 2, 2 / 3])


def test_gower_takes_categories_by_name_or_by_dtype():
    table = pd.DataFrame({"code": [1, 2, 9], "size": [0.0, 0.0, 0.0]})
    for index in (
        nk.Index(table, "gower", {"categorical": ["code"]}),
        nk.Index(table.astype({"code": "category"}), "gower"),
    ):
        assert index.search([[1, 0.0]], 3)[0].tolist() == [[0, 0.5, 0.5]]
    with pytest.raises(ValueError, match="'cod', which is not a column"):
        nk.Index(table, "gower", {"categorical": ["cod"]})
    with pytest.raises(ValueError, match="'tall' in row 0, column 1"):
        nk.Index(table, "gower").search([[1, "tall"]], 1)


def test_gower_codes_are_those_of_released_models():
    table = pd.DataFrame(
        {
            "city": ["Oslo"],
            "day": pd.to_datetime(["2024-01-02"]),
            "price": [decimal.Decimal("1.50")],
            "level": pd.Categorical([3]),
            "member": [True],
        }
    )
    space = make_space("gower", {"categorical": list(table)})
    space.infer_columns(table)
    assert space.encode(table, "X", is_stored=True).tolist() == [
        [1.6255923109260614e57, 4.792388394335266e21, 7.793676427215686e53, 3.0, 1.0]
    ]
    assert list(space.category_texts.values()) == ["Oslo", "2024-01-02 00:00:00", "1.50"]


def manhattan(a, b, scale=1.0):
    total = 0.0
    for column in range(len(a)):
        total += abs(a[column] - b[column])
    return total * scale


@pytest.mark.parametrize("algorithm", ["auto", "ball_tree"])
@pytest.mark.parametrize("function", [manhattan, numba.njit(manhattan)], ids=["plain", "jitted"])
def test_a_function_is_compiled(function, algorithm):
    rows, queries = rows_and_queries(np.random.default_rng(3), "gaussian", 3000, 5, 3, np.float32)
    index = nk.Index(rows, function, {"scale": 2.0}, algorithm)
    assert index._frozen.space.metric.data is not None
    assert index.algorithm == ("brute" if algorithm == "auto" else algorithm)
    oracle.assert_nearest(
        index.search(queries, 7), 2 * oracle.distances(queries, rows, "manhattan"), 7
    )


def test_a_function_that_cannot_be_compiled_sees_only_live_rows():
    seen = set()

    def recording(query, row):
        seen.add(tuple(row))
        return manhattan(query, row)

    rows = np.random.default_rng(4).normal(size=(30, 2))
    index = nk.Index(rows, recording, algorithm="ball_tree")
    index.remove([0, 1])
    oracle.assert_nearest(
        index.search(rows[:3], 4), oracle.distances(rows[:3], rows[2:], "manhattan"), 4, index.ids
    )
    assert seen == set(map(tuple, rows[2:]))


def test_a_compiled_function_sees_only_real_rows():
    def whole_rows_only(query, row):
        if row[0] != round(row[0]) or row[1] != 7:
            raise ValueError("made-up row")
        return abs(query[0] - row[0])

    rows = np.column_stack([np.arange(203.0), np.full(203, 7)])
    for algorithm in "brute", "ball_tree":
        assert nk.Index(rows, whole_rows_only, algorithm=algorithm).search([[5.2, 7]], 2)[
            1
        ].tolist() == [[5, 6]]
    with pytest.raises(ValueError, match="made-up row"):
        nk.Index(rows + 0.5, whole_rows_only).search(rows, 1)


def test_a_function_is_compiled_again_when_a_value_that_it_reads_changes():
    def scaled(a, b):
        return factor * abs(a[0] - b[0])

    factor = 1.0
    assert nk.Index([[0.0]], scaled).search([[1.0]], 1)[0] == 1
    factor = 3.0
    assert nk.Index([[0.0]], scaled).search([[1.0]], 1)[0] == 3


def test_a_function_may_be_negative_and_asymmetric_but_not_nan():
    assert nk.Index([[1], [5], [3]], lambda query, row: query[0] - 2 * row[0]).search([[1]], 3)[
        0
    ].tolist() == [[-9, -5, -1]]
    for function in lambda a, b: np.nan, lambda a, b: float("nan" if {} == {} else 0):
        with pytest.raises(ValueError, match="returned NaN"):
            nk.Index([[0]], function).search([[0]], 1)


def test_scikit_learns_metric_objects_and_pyfunc():
    for metric, parameters in [
        (DistanceMetric.get_metric("manhattan"), None),
        (DistanceMetric.get_metric("minkowski", p=1, w=np.ones(2)), None),
        ("pyfunc", {"func": manhattan}),
    ]:
        assert nk.Index([[0, 0], [1, 2]], metric, parameters).search([[1, 1]], 2)[0].tolist() == [
            [1, 2]
        ]


@pytest.mark.parametrize("algorithm", ["brute", "kd_tree", "va_file"])
@pytest.mark.parametrize("scale", [1e-170, 1e-161, 1e153, 1e160])
def test_squares_that_underflow_or_overflow_are_ties(algorithm, scale):
    rows, queries = np.split(scale * np.random.default_rng(0).normal(size=(640, 12)), [600])
    with np.errstate(over="ignore", under="ignore"):
        matrix = oracle.distances(queries, rows, "sqeuclidean")
    index = nk.Index(rows, "sqeuclidean", algorithm=algorithm)
    oracle.assert_nearest(index.search(queries, 5), matrix, 5)
