"""Approximate search reaches the recall asked for, and reports true distances."""

import copy

import numpy as np
import oracle
import pytest
from algorithm_helpers import QUERIES, ROWS, algorithm_of, built, recall_of
from scipy.spatial.distance import cdist
from sklearn.manifold import TSNE

import nearkin as nk
from nearkin.algorithms.recall.tuned_search import USE_EXACT, Calibrator
from nearkin.storage.stored_names import GRAPH_KEYS, SEGMENT_KEYS

APPROXIMATE = ["graph", "lsh"]


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
@pytest.mark.parametrize("algorithm", APPROXIMATE)
def test_the_recall_is_reached_and_not_by_exact_search(algorithm, metric):
    index = built(algorithm, metric)
    for k in 1, 10, 37, 100:
        recall = recall_of(index, QUERIES, ROWS, k, metric)
        assert recall > 0.89
        assert algorithm_of(index).ef(k) != USE_EXACT
        assert index.measure_recall(QUERIES, k) == pytest.approx(recall)
    assert index.algorithm == algorithm
    assert index.measure_recall(QUERIES, 10) < 1
    distances, ids = index.search(QUERIES[:9], 3)
    np.testing.assert_array_equal(
        distances, np.take_along_axis(oracle.distances(QUERIES[:9], ROWS, metric), ids, 1)
    )


@pytest.mark.parametrize("algorithm", APPROXIMATE)
def test_neither_threads_nor_batches_change_an_answer(algorithm):
    alone = nk.Index(ROWS, algorithm=algorithm, recall=0.9, n_jobs=1)
    expected = built(algorithm)
    np.testing.assert_equal(
        algorithm_of(alone).state()["searcher"], algorithm_of(expected).state()["searcher"]
    )
    ids = expected.search(QUERIES, 7)[1]
    np.testing.assert_array_equal(alone.search(QUERIES, 7)[1], ids)
    np.testing.assert_array_equal(
        [alone.search([query], 7)[1][0] for query in QUERIES[:30]], ids[:30]
    )
    assert alone.search(QUERIES[:0], 7)[1].shape == (0, 7)


@pytest.mark.parametrize("algorithm", APPROXIMATE)
@pytest.mark.parametrize("which", ["1%", "30%", "far side"])
def test_allowing_some_rows(algorithm, which):
    draws = np.random.default_rng(0).random(len(ROWS))
    (ids,) = np.nonzero({"1%": draws < 0.01, "30%": draws < 0.3, "far side": ROWS[:, 0] > 3}[which])
    assert recall_of(built(algorithm), QUERIES, ROWS[ids], 10, ids=ids, allow=ids) > 0.89


@pytest.mark.parametrize("algorithm", APPROXIMATE)
def test_leaving_whole_clusters_out(algorithm):
    rng = np.random.default_rng(0)
    clusters = rng.integers(0, 8, 3300)
    rows = 3 * rng.normal(size=(8, 32))[clusters] + rng.normal(size=(3300, 32))
    (ids,) = np.nonzero(clusters[:3000] < 4)
    index = nk.Index(rows[:3000], algorithm=algorithm, recall=0.95)
    assert recall_of(index, rows[3000:], rows[ids], 10, ids=ids, allow=ids) > 0.945


@pytest.mark.parametrize("algorithm", APPROXIMATE)
@pytest.mark.parametrize("share", [0.3, 0.9])
def test_removing_rows_and_saving_without_them(algorithm, share, tmp_path):
    index = built(algorithm)
    is_gone = np.random.default_rng(0).random(len(ROWS)) < share
    index.remove(np.flatnonzero(is_gone))
    assert recall_of(index, QUERIES, ROWS[~is_gone], 10, ids=index.ids) > 0.89
    before = index.search(QUERIES, 10)
    nk.save(index, tmp_path / "index.nk")
    assert ROWS[is_gone][0].tobytes() not in (tmp_path / "index.nk").read_bytes()
    np.testing.assert_array_equal(index.search(QUERIES, 10), before)
    loaded = nk.load(tmp_path / "index.nk")
    assert recall_of(loaded, QUERIES, ROWS[~is_gone], 10, ids=index.ids) > 0.89


@pytest.mark.parametrize("algorithm", APPROXIMATE)
def test_loading_neither_builds_nor_calibrates(algorithm, tmp_path, monkeypatch):
    index = built(algorithm)
    index.add(QUERIES[:50])
    expected = index.search(QUERIES, 7)
    nk.save(index, tmp_path / "index.nk")
    monkeypatch.delattr("nearkin.algorithms.graph.nodes.build_edges")
    with monkeypatch.context() as patch:
        patch.delattr(Calibrator, "_calibrate")
        loaded = nk.load(tmp_path / "index.nk")
        np.testing.assert_array_equal(loaded.search(QUERIES, 7), expected)
    np.testing.assert_array_equal(loaded.search(QUERIES, 23), index.search(QUERIES, 23))


@pytest.mark.parametrize("algorithm", APPROXIMATE)
@pytest.mark.parametrize("n_inside", [3, 40, 300])
def test_within(algorithm, n_inside):
    matrix = cdist(QUERIES[:100], ROWS)
    radius = np.median(np.sort(matrix)[:, n_inside])
    distances, ids = built(algorithm).within(QUERIES[:100], radius)
    for query, (own, found) in enumerate(zip(distances, ids, strict=True)):
        np.testing.assert_allclose(own, np.sort(matrix[query, found]))
        assert len(set(found)) == len(found)
        assert (own <= radius).all()
    assert sum(map(len, ids)) > 0.89 * (matrix <= radius).sum()


@pytest.mark.parametrize("algorithm", APPROXIMATE)
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_many_zero_rows(algorithm, metric, monkeypatch):
    rng = np.random.default_rng(0)
    rows = np.vstack([rng.normal(size=(2400, 24)), np.zeros((600, 24))])
    queries = rng.normal(size=(300, 24))
    index = nk.Index(rows, metric, algorithm=algorithm, recall=0.9)
    search = algorithm_of(index)
    assert search.name == algorithm
    assert search.ef(10) != USE_EXACT
    monkeypatch.setattr(search.exact, "find", lambda *_: pytest.fail("searched exactly"))

    distances, ids = index._frozen._searches.for_own_rows().nearest(queries, 10)  # With no checks.
    matrix = oracle.distances(queries, rows, metric)
    np.testing.assert_array_equal(distances, np.take_along_axis(matrix, ids, 1))
    assert np.diff(np.sort(ids)).min() > 0
    assert np.mean(distances <= np.sort(matrix)[:, [9]]) > 0.89


@pytest.mark.parametrize("algorithm", APPROXIMATE)
@pytest.mark.parametrize("is_inner", [False, True])
def test_a_stored_search_with_an_unknown_key_is_refused(algorithm, is_inner):
    state = copy.deepcopy(built(algorithm).__getstate__())
    segment = state["segments"][0][1]
    (segment["searcher"] if is_inner else segment)["extra"] = 1
    with pytest.raises(ValueError, match="unknown key 'extra'"):
        object.__new__(nk.Index).__setstate__(state)


@pytest.mark.parametrize("key", [*SEGMENT_KEYS, *GRAPH_KEYS])
def test_a_stored_search_with_a_missing_key_is_refused(key):
    state = copy.deepcopy(built("graph").__getstate__())
    segment = state["segments"][0][1]
    del (segment if key in SEGMENT_KEYS else segment["searcher"])[key]
    with pytest.raises(ValueError, match=f"lacks the key '{key}'"):
        object.__new__(nk.Index).__setstate__(state)


def test_k_above_what_the_buckets_hold():
    index = nk.Index(
        ROWS,
        algorithm="lsh",
        recall=0.5,
        algorithm_params={"tables": 1, "hashes": 20, "nprobe": 1, "ef": 1},
    )
    assert recall_of(index, QUERIES, ROWS, 50) > 0.9
    assert recall_of(built("graph"), QUERIES[:8], ROWS, len(ROWS)) == 1


@pytest.mark.parametrize("algorithm", [*APPROXIMATE, "auto"])
def test_columns_with_no_structure(algorithm):
    rows = np.random.default_rng(0).normal(size=(4200, 128))
    index = nk.Index(rows[200:], algorithm=algorithm, recall=0.95)
    assert recall_of(index, rows[:200], rows[200:], 10) > 0.94
    assert index.algorithm == algorithm.replace("auto", "va_file")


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
    labels = ROWS[:, 0] > 0
    arguments = {"algorithm": "graph", "recall": 0.95}
    model = nk.KNeighborsClassifier(**arguments).fit(ROWS, labels, np.arange(len(ROWS)) % 9)
    exact = nk.KNeighborsClassifier().fit(ROWS, labels, np.arange(len(ROWS)) % 9)
    for queries in QUERIES, None:
        assert np.mean(model.predict(queries) == exact.predict(queries)) > 0.97
    nk.save(model, tmp_path / "model.nk")
    np.testing.assert_array_equal(
        nk.load(tmp_path / "model.nk").predict_proba(QUERIES), model.predict_proba(QUERIES)
    )
    nk.save(model.forget(range(500)), tmp_path / "model.nk")
    expected = exact.forget(range(500)).predict(QUERIES)
    assert np.mean(nk.load(tmp_path / "model.nk").predict(QUERIES) == expected) > 0.97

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
@pytest.mark.parametrize("algorithm", APPROXIMATE)
def test_a_fixed_ef_needs_no_calibration(algorithm, monkeypatch):
    monkeypatch.delattr(Calibrator, "_calibrate")
    rows, queries = np.split(np.random.default_rng(0).normal(size=(4077, 16)), [4000])
    extras = {"M": 12} if algorithm == "graph" else {"tables": 20}
    recall_by_query = [
        recall_of(
            nk.Index(rows, "cosine", None, algorithm, 0.5, algorithm_params={"ef": ef, **extras}),
            queries,
            rows,
            10,
            "cosine",
        )
        for ef in (10, 400)
    ]
    assert recall_by_query[0] < 0.97 < recall_by_query[1]
