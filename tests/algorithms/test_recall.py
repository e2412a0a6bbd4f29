"""Approximate search reaches the recall asked for, and reports true distances."""

import copy
from functools import cache

import numpy as np
import oracle
import pytest
from samples import documents
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order
from scipy.spatial.distance import cdist
from sklearn.manifold import TSNE

import nearkin as nk
from nearkin.algorithms.base import BuildParams
from nearkin.algorithms.graph import algorithm as graph
from nearkin.algorithms.graph.ivf import CodePanels, scan_spans
from nearkin.algorithms.graph.pruning import symmetrize
from nearkin.algorithms.quantization.approx_codes import ApproxQuantizer
from nearkin.algorithms.quantization.codes import take_codes
from nearkin.algorithms.recall import calibration
from nearkin.algorithms.recall.tuned_search import USE_EXACT, RecallTunedSearch
from nearkin.metrics import make_space
from nearkin.simd.ranking import TAG_BITS, empty_keys

BOTH = ["graph", "lsh"]


def manifold(n_rows, n_columns=40, seed=0):
    """Clusters in 14 of the dimensions, with a little noise in all."""
    shape, rng = np.random.default_rng(0), np.random.default_rng(seed)
    centers, axes = shape.normal(size=(20, 14)), shape.normal(size=(14, n_columns))
    points = centers[rng.integers(0, 20, n_rows)] + rng.normal(size=(n_rows, 14))
    return (points @ axes + 0.3 * rng.normal(size=(n_rows, n_columns))).astype(np.float32)


ROWS, QUERIES = manifold(6000), manifold(400, seed=1)


@cache
def _built(algorithm, metric="euclidean"):
    return nk.Index(ROWS, metric, algorithm=algorithm, recall=0.9)


def built(*arguments):
    return copy.copy(_built(*arguments))


def search_of(index):
    return index._snapshot.segments[0].algorithm


def recall_of(index, queries, rows, k, metric="euclidean", ids=None, **allow):
    """Check what an answer promises whatever its recall, and give that."""
    distances, found = index.search(queries, k, **allow)
    matrix = cdist(
        oracle.dense(queries), oracle.dense(rows), metric.replace("manhattan", "cityblock")
    )
    places = found if ids is None else np.searchsorted(ids, found)
    assert ids is None or np.isin(found, ids).all()
    assert np.diff(np.sort(found)).min(initial=1) > 0
    np.testing.assert_allclose(
        distances, np.take_along_axis(matrix, places, 1), rtol=1e-9, atol=1e-12
    )
    np.testing.assert_array_equal(np.lexsort((found, distances)), np.indices(found.shape)[1])
    return np.mean(distances <= np.sort(matrix)[:, [k - 1]] * (1 + 1e-9) + 1e-12)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
@pytest.mark.parametrize("algorithm", BOTH)
def test_the_recall_is_reached_and_not_by_exact_search(algorithm, metric):
    index = built(algorithm, metric)
    for k in 1, 10, 37, 100:
        recall = recall_of(index, QUERIES, ROWS, k, metric)
        assert recall > 0.89 and search_of(index).ef(k) != USE_EXACT
        assert index.measure_recall(QUERIES, k) == pytest.approx(recall)
    assert index.algorithm == algorithm and index.measure_recall(QUERIES, 10) < 1
    distances, ids = index.search(QUERIES[:5], 3)
    np.testing.assert_array_equal(
        distances, np.take_along_axis(oracle.distances(QUERIES[:5], ROWS, metric), ids, 1)
    )


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_a_higher_recall_on_principal_axes(metric):
    rows, queries = manifold(9000, 150), manifold(300, 150, seed=1)
    index = nk.Index(rows, metric, algorithm="graph", recall=0.99)
    assert search_of(index).approximate._quantizer.routing_width == 64
    assert (
        recall_of(index, queries, rows, 10, metric) > 0.985 and search_of(index).ef(10) != USE_EXACT
    )


@pytest.mark.parametrize(
    ("metric", "make"),
    [
        ("hamming", lambda rows: rows > 0),
        ("hamming", lambda rows: np.digitize(rows, [-3, 3])),
        ("jaccard", lambda rows: rows > 3),
        ("jaccard", lambda rows: sparse.csr_array(rows > 3)),
        ("cosine", lambda rows: sparse.csr_array(rows * (rows > 0))),
        ("euclidean", lambda rows: sparse.csr_array(rows * (rows > 0))),
        ("manhattan", lambda rows: sparse.csr_array(rows * (rows > 0))),
    ],
)
def test_lsh_on_bits_sets_and_sparse_rows(metric, make):
    rows, queries = make(ROWS[:2500]), make(QUERIES[:200])
    index = nk.Index(rows, metric, algorithm="lsh", recall=0.8)
    assert (
        recall_of(index, queries, rows, 10, metric) > 0.79 and search_of(index).ef(10) != USE_EXACT
    )


@pytest.mark.parametrize("algorithm", BOTH)
def test_neither_threads_nor_batches_change_an_answer(algorithm):
    alone, expected = nk.Index(ROWS, algorithm=algorithm, recall=0.9, n_jobs=1), built(algorithm)
    np.testing.assert_equal(
        search_of(alone).state()["searcher"], search_of(expected).state()["searcher"]
    )
    ids = expected.search(QUERIES, 7)[1]
    np.testing.assert_array_equal(alone.search(QUERIES, 7)[1], ids)
    np.testing.assert_array_equal(
        [alone.search([query], 7)[1][0] for query in QUERIES[:30]], ids[:30]
    )
    assert alone.search(QUERIES[:0], 7)[1].shape == (0, 7)


@pytest.mark.parametrize("algorithm", BOTH)
@pytest.mark.parametrize("which", ["1%", "30%", "far side"])
def test_allowing_some_rows(algorithm, which):
    draws = np.random.default_rng(0).random(len(ROWS))
    (ids,) = np.nonzero({"1%": draws < 0.01, "30%": draws < 0.3, "far side": ROWS[:, 0] > 3}[which])
    assert recall_of(built(algorithm), QUERIES, ROWS[ids], 10, ids=ids, allow=ids) > 0.89


@pytest.mark.parametrize("algorithm", BOTH)
def test_leaving_whole_clusters_out(algorithm):
    rng = np.random.default_rng(0)
    clusters = rng.integers(0, 8, 3300)
    rows, (ids,) = (
        3 * rng.normal(size=(8, 32))[clusters] + rng.normal(size=(3300, 32)),
        np.nonzero(clusters[:3000] < 4),
    )
    index = nk.Index(rows[:3000], algorithm=algorithm, recall=0.95)
    assert recall_of(index, rows[3000:], rows[ids], 10, ids=ids, allow=ids) > 0.945


@pytest.mark.parametrize("algorithm", BOTH)
@pytest.mark.parametrize("share", [0.3, 0.9])
def test_removing_rows_and_saving_without_them(algorithm, share, tmp_path):
    index, is_gone = built(algorithm), np.random.default_rng(0).random(len(ROWS)) < share
    index.remove(np.flatnonzero(is_gone))
    assert recall_of(index, QUERIES, ROWS[~is_gone], 10, ids=index.ids) > 0.89
    nk.save(index, tmp_path / "index.nk")
    assert ROWS[is_gone][0].tobytes() not in (tmp_path / "index.nk").read_bytes()
    np.testing.assert_array_equal(
        nk.load(tmp_path / "index.nk").search(QUERIES, 10), index.search(QUERIES, 10)
    )


@pytest.mark.parametrize("algorithm", BOTH)
def test_loading_neither_builds_nor_calibrates(algorithm, tmp_path, monkeypatch):
    index = built(algorithm)
    index.add(QUERIES[:50])
    expected = index.search(QUERIES, 7)
    nk.save(index, tmp_path / "index.nk")
    monkeypatch.delattr(graph, "build_edges")
    with monkeypatch.context() as patch:
        patch.delattr(RecallTunedSearch, "_calibrate")
        loaded = nk.load(tmp_path / "index.nk")
        np.testing.assert_array_equal(loaded.search(QUERIES, 7), expected)
    np.testing.assert_array_equal(loaded.search(QUERIES, 23), index.search(QUERIES, 23))


@pytest.mark.parametrize(
    ("key", "value"), [("edges", 6000), ("edges", -1), ("positions", 7), ("starts", 10**6)]
)
def test_a_stored_graph_that_points_outside_is_refused(key, value):
    state = copy.deepcopy(built("graph").__getstate__())
    state["segments"][0][1]["searcher"][key].flat[-1] = value
    with pytest.raises(ValueError, match="stored graph"):
        object.__new__(nk.Index).__setstate__(state)


@pytest.mark.parametrize("algorithm", BOTH)
@pytest.mark.parametrize("n_inside", [3, 40, 300])
def test_within(algorithm, n_inside):
    matrix = cdist(QUERIES[:100], ROWS)
    radius = np.median(np.sort(matrix)[:, n_inside])
    distances, ids = built(algorithm).within(QUERIES[:100], radius)
    for query, (own, found) in enumerate(zip(distances, ids, strict=True)):
        np.testing.assert_allclose(own, np.sort(matrix[query, found]))
        assert len(set(found)) == len(found) and (own <= radius).all()
    assert sum(map(len, ids)) > 0.89 * (matrix <= radius).sum()


@pytest.mark.parametrize("algorithm", BOTH)
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_many_zero_rows(algorithm, metric):
    rng = np.random.default_rng(0)
    rows, queries = (
        np.vstack([rng.normal(size=(2400, 24)), np.zeros((600, 24))]),
        rng.normal(size=(300, 24)),
    )
    assert (
        nk.Index(rows, metric, algorithm=algorithm, recall=0.9).measure_recall(queries, 10) > 0.89
    )


def test_k_above_what_the_buckets_hold():
    index = nk.Index(
        ROWS,
        algorithm="lsh",
        recall=0.5,
        algorithm_params={"tables": 1, "hashes": 20, "nprobe": 1, "ef": 1},
    )
    assert recall_of(index, QUERIES, ROWS, 50) > 0.9
    assert recall_of(built("graph"), QUERIES[:2], ROWS, len(ROWS)) == 1


@pytest.mark.parametrize("spread", [0.05, 1e-7])
def test_far_tight_clusters_and_a_new_one(spread):
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(61, 32))
    rows, queries = (
        centers[np.arange(size) % 60] + spread * rng.normal(size=(size, 32)) for size in (4800, 240)
    )
    index = nk.Index(rows, algorithm="graph", recall=0.9)
    _, starts, edges = search_of(index).approximate._graph
    sources, targets = (
        np.append(np.indices(edges.shape)[0], 0 * starts[:-1]),
        np.append(edges, starts[:-1]),
    )
    assert len(
        breadth_first_order(sparse.csr_array((np.ones(len(sources)), (sources, targets))), 0)[0]
    ) == len(rows)
    assert recall_of(index, queries, rows, 10) > 0.89
    new = centers[60] + spread * rng.normal(size=(100, 32))
    ids = index.add(new)
    np.testing.assert_array_equal(index.search(new, 1)[1][:, 0], ids)


@pytest.mark.parametrize("algorithm", [*BOTH, "auto"])
def test_columns_with_no_structure(algorithm):
    rows = np.random.default_rng(0).normal(size=(4200, 128))
    index = nk.Index(rows[200:], algorithm=algorithm, recall=0.95)
    assert recall_of(index, rows[:200], rows[200:], 10) > 0.94
    assert index.algorithm == algorithm.replace("auto", "va_file")


def test_auto_takes_a_graph_only_where_it_pays():
    rows = manifold(70_000, 128)
    assert nk.Index(rows, recall=0.9).algorithm == "graph"
    assert nk.Index(rows, recall=0.9999).algorithm == "va_file"
    assert nk.Index(rows[:, :3], recall=0.9).algorithm == "kd_tree"
    assert (
        nk.Index(documents(np.random.default_rng(0), 300, 50, 3), "cosine", recall=0.9).algorithm
        == "inverted"
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"algorithm": "graph"}, "recall=0.95"),
        ({"algorithm": "lsh"}, "recall=0.95"),
        ({"recall": 95}, "at most 1"),
        ({"recall": 0.9, "algorithm": "graph", "metric": "hamming"}, "cannot search"),
        ({"recall": 0.9, "algorithm": "graph", "algorithm_params": {"nprobe": 2}}, "takes M, ef"),
        ({"recall": 0.9, "algorithm": "graph", "algorithm_params": {"M": 2}}, "from 8"),
    ],
)
def test_what_cannot_work_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        nk.Index(ROWS[:9], **arguments)


def test_estimators(tmp_path):
    labels, arguments = ROWS[:, 0] > 0, {"algorithm": "graph", "recall": 0.95}
    model = nk.KNeighborsClassifier(**arguments).fit(ROWS, labels, np.arange(len(ROWS)) % 9)
    exact = nk.KNeighborsClassifier().fit(ROWS, labels, np.arange(len(ROWS)) % 9)
    for queries in QUERIES, None:
        assert np.mean(model.predict(queries) == exact.predict(queries)) > 0.97
    model.forget(range(500)).predict(QUERIES)
    nk.save(model, tmp_path / "model.nk")
    np.testing.assert_array_equal(
        nk.load(tmp_path / "model.nk").predict_proba(QUERIES), model.predict_proba(QUERIES)
    )

    rows = ROWS[:1500]
    found, true = (
        nk.KNeighborsTransformer(n_neighbors=16, **one).fit_transform(rows)
        for one in (arguments, {})
    )
    assert (found != 0).multiply(true != 0).sum() > 0.95 * 16 * len(rows)
    assert TSNE(perplexity=5, metric="precomputed", init="random", max_iter=250).fit_transform(
        found
    ).shape == (1500, 2)


@pytest.mark.simd
@pytest.mark.parametrize("algorithm", BOTH)
def test_experts_settle_the_effort(algorithm, monkeypatch):
    monkeypatch.delattr(RecallTunedSearch, "_calibrate")
    rows, queries = np.split(np.random.default_rng(0).normal(size=(4077, 16)), [4000])
    extras = {"M": 12} if algorithm == "graph" else {"tables": 20}
    recalls = [
        recall_of(
            nk.Index(rows, "cosine", None, algorithm, 0.5, algorithm_params={"ef": ef, **extras}),
            queries,
            rows,
            10,
            "cosine",
        )
        for ef in (10, 400)
    ]
    assert recalls[0] < 0.97 < recalls[1]


@pytest.mark.simd
@pytest.mark.byte_product
@pytest.mark.parametrize("n_columns", [5, 70])
def test_tiles_of_short_codes_rank_as_float64_does(n_columns):
    rows = manifold(333, n_columns)
    quantizer = ApproxQuantizer(rows, BuildParams(make_space("euclidean", None).metric, 1, 0))
    approx_codes, keys = quantizer.encode_all(rows).routing_codes, empty_keys(7, 8)
    scan_spans(
        CodePanels.of(approx_codes),
        np.array([[20, 100, 0, 7], [100, 333, 0, 7]]),
        take_codes(approx_codes, np.arange(7)),
        np.arange(7),
        keys,
    )
    estimates = np.sqrt((keys >> 32).astype(np.int32).view(np.float32)) / quantizer.scaler.scale
    matrix = cdist(rows[:7], rows)
    np.testing.assert_allclose(
        estimates, np.take_along_axis(matrix, keys & TAG_BITS, 1), rtol=0.01, atol=0.2
    )
    np.testing.assert_allclose(estimates, np.sort(matrix[:, 20:])[:, :8], rtol=0.01, atol=0.2)


def test_edges_are_listed_both_ways_once():
    starts, nodes = symmetrize(np.array([[1, 2], [0, 1], [2, 2]], np.int32))
    assert [sorted(part) for part in np.split(nodes, starts[1:-1])] == [[1, 2], [0], [0]]


@pytest.mark.parametrize("goal", [0.5, 0.9, 0.99, 0.99999])
def test_the_least_effort_is_found_in_a_few_tries(goal):
    tried = []
    ef = calibration.find_ef(lambda one: tried.append(one) or 1 - 4 / one**1.3, goal, 10, 2000)
    needed = max(10, (4 / (1 - goal)) ** (1 / 1.3))
    assert len(tried) < 10 and (ef is None if needed > 2000 else needed <= ef <= 1.07 * needed + 1)


def test_the_margin_covers_sampling_error():
    samples = np.random.default_rng(0).random((2000, 300)) < 0.9
    assert 0 < np.mean([calibration.recall_lower_bound(one) > 0.9 for one in samples]) < 0.02
