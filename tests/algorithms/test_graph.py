"""The graph's parts, its reachability, and its stored form."""

import copy

import numpy as np
import oracle
import pytest
from algorithm_helpers import algorithm_of, built, manifold, recall_of
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order
from scipy.spatial.distance import cdist

import nearkin as nk
from nearkin._utils.arrays import read_only
from nearkin.algorithms.base import BuildParams
from nearkin.algorithms.graph import ivf
from nearkin.algorithms.graph.pruning import renumber_edges, reverse_edges
from nearkin.algorithms.graph.span_scan import scanning_step
from nearkin.algorithms.quantization.approx_codes import OFFSET, ApproxQuantizer, quantize_points
from nearkin.algorithms.quantization.codes import STEP, read_only_codes, take_codes
from nearkin.algorithms.quantization.residual_codes import (
    DISTORTIONS,
    ResidualCodes,
    write_residuals,
)
from nearkin.algorithms.recall.tuned_search import USE_EXACT
from nearkin.metrics import make_space
from nearkin.simd.selection import TAG_MASK, empty_keys


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_a_higher_recall_on_principal_axes(metric):
    rows = manifold(9000, 150)
    queries = manifold(300, 150, seed=1)
    index = nk.Index(rows, metric, algorithm="graph", recall=0.99)
    assert algorithm_of(index).approximate.nodes.centroids.width == 64
    assert recall_of(index, queries, rows, 10, metric) > 0.985
    assert algorithm_of(index).ef(10) != USE_EXACT


@pytest.mark.parametrize(
    ("key", "value"),
    [("edges", 6000), ("edges", -1), ("positions", 7), ("starts", 10**6), ("held_out", -1)],
)
def test_a_stored_graph_that_points_outside_is_refused(key, value):
    state = copy.deepcopy(built("graph").__getstate__())
    state["segments"][0][1]["searcher"][key].flat[-1] = value
    with pytest.raises(ValueError, match="stored graph"):
        object.__new__(nk.Index).__setstate__(state)


@pytest.mark.parametrize("spread", [0.05, 1e-7])
def test_far_tight_clusters_and_a_new_one(spread):
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(61, 32))
    rows, queries = (
        centers[np.arange(size) % 60] + spread * rng.normal(size=(size, 32)) for size in (4800, 240)
    )
    index = nk.Index(rows, algorithm="graph", recall=0.9)
    nodes = algorithm_of(index).approximate.nodes
    starts, edges = nodes.lists.starts, nodes.edges
    sources = np.append(np.indices(edges.shape)[0], 0 * starts[:-1])
    targets = np.append(edges, starts[:-1])
    assert len(
        breadth_first_order(sparse.csr_array((np.ones(len(sources)), (sources, targets))), 0)[0]
    ) == len(rows)
    assert recall_of(index, queries, rows, 10) > 0.89
    new = centers[60] + spread * rng.normal(size=(100, 32))
    ids = index.add(new)
    np.testing.assert_array_equal(index.search(new, 1)[1][:, 0], ids)


@pytest.mark.simd
@pytest.mark.byte_product
@pytest.mark.parametrize("n_columns", [5, 70])
def test_tiles_of_short_codes_rank_as_float64_does(n_columns):
    rows = manifold(333, n_columns)
    quantizer = ApproxQuantizer.fit(rows, BuildParams(make_space("euclidean", None).metric, 1, 0))
    approx_codes = quantizer.encode_all(rows).routing_codes
    keys = empty_keys(7, 8)
    spans, probes = np.array([[20, 100], [100, 333]]), np.tile([0, 1], (7, 1))
    query_codes = take_codes(approx_codes, np.arange(7))
    scanning_step(approx_codes, quantizer.routing_width, spans, probes, 2, query_codes, keys)(7)
    estimates = np.sqrt((keys >> 32).astype(np.int32).view(np.float32)) / quantizer.scaler.scale
    matrix = cdist(rows[:7], rows)
    np.testing.assert_allclose(
        estimates, np.take_along_axis(matrix, keys & TAG_MASK, 1), rtol=0.01, atol=0.2
    )
    np.testing.assert_allclose(estimates, np.sort(matrix[:, 20:])[:, :8], rtol=0.01, atol=0.2)


def decoded(codes, width):
    return (codes.packed_codes.view(np.int8)[:, :width] - OFFSET) * codes.row_stats[:, [STEP]]


@pytest.mark.simd
@pytest.mark.byte_product
@pytest.mark.parametrize("bits", DISTORTIONS)
def test_tiles_of_residual_codes_give_the_estimates_of_rabitq(bits):
    rng, width = np.random.default_rng(0), 96
    means = 3 * rng.normal(size=(2, width)).astype(np.float32)
    lists = np.repeat(np.int32([0, 1]), [70, 130])
    points = means[np.append(lists, [0, 1] * 4)] + rng.normal(size=(208, width)).astype(np.float32)
    centroids = read_only_codes(quantize_points(means))
    row_codes, query_codes = quantize_points(points[:200]), quantize_points(points[200:])
    codes = ResidualCodes.zeros(200, width, bits)
    write_residuals(codes, np.arange(200, dtype=np.int32), row_codes, centroids, lists)
    probes, keys = ivf.Centroids(centroids, width).nearest(query_codes, 2), empty_keys(8, 200)
    spans, probes = np.array([[0, 70], [70, 200]]), np.ascontiguousarray(probes)
    scanning_step(read_only_codes(codes), width, spans, probes, 2, query_codes, keys)(8)
    found = np.empty((8, 200))
    np.put_along_axis(found, keys & TAG_MASK, (keys >> 32).astype(np.int32).view(np.float32), 1)

    rows, queries, own_means = (decoded(one, width) for one in (row_codes, query_codes, centroids))
    residuals, half = rows - own_means[lists], 2 ** (bits - 1)
    squares = (residuals**2).sum(axis=1, keepdims=True)
    step = {1: 1.596, 2: 0.9957, 4: 0.3352}[bits] * np.sqrt(squares / width)
    levels = np.clip(np.floor(residuals / step), -half, half - 1) + 0.5
    unbiased = levels * squares / (levels * residuals).sum(axis=1, keepdims=True)
    offsets = queries[:, None] - own_means[lists]
    expected = (offsets**2).sum(axis=2) + squares.T - 2 * (offsets * unbiased).sum(axis=2)
    np.testing.assert_allclose(found, expected, rtol=0.003, atol=0.5)
    errors = found / cdist(queries, rows, "sqeuclidean") - 1
    assert abs(errors.mean()) < 0.01
    assert errors.std() < 0.2 * DISTORTIONS[bits] ** 0.5


def test_reverse_edges_come_from_the_given_spans():
    edges = np.array([[1, 2], [0, 1], [2, 2], [0, 1]], np.int32)
    starts, nodes = reverse_edges(edges, np.array([[0, 3]]))
    assert [sorted(part) for part in np.split(nodes, starts[1:-1])] == [[1], [0], [0], []]


def test_an_edge_to_a_removed_node_leads_on_to_its_first_new_neighbor():
    edges = read_only(np.array([[1, 2, 0], [0, 2, 3], [1, 2, 2], [0, 3, 3]], np.int32))
    renumbered = np.empty((3, 3), np.int32)
    renumber_edges(edges, np.int32([0, -1, 1, 2]), 0, 4, renumbered)
    assert renumbered.tolist() == [[1, 2, 0], [0, 1, 1], [0, 2, 2]]


def test_many_lists_are_reached_through_coarse_lists(monkeypatch, tmp_path):
    monkeypatch.setattr(ivf, "_MAX_FLAT_LISTS", 40)
    rows, queries = manifold(15_000), manifold(300, seed=1)
    index = nk.Index(rows, algorithm="graph", recall=0.9)
    centroids = algorithm_of(index).approximate.nodes.centroids
    assert centroids.n_scanned(1) < centroids.count + len(centroids.coarse_starts) - 1
    assert 0.89 < recall_of(index, queries, rows, 10) < 1
    nk.save(index, tmp_path / "index.nk")
    np.testing.assert_equal(
        nk.load(tmp_path / "index.nk").search(queries, 10), index.search(queries, 10)
    )


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan", "inner_product"])
def test_exact_search_on_a_graphs_own_codes(metric):
    rows, queries = manifold(3000), manifold(20, seed=1)
    rows[5] = queries[0] = 0
    rows[6] *= 1e15
    index = nk.Index(rows, metric, algorithm="graph", recall=0.8)
    graph = algorithm_of(index)
    row_codes = graph.exact.quantizer.row_codes
    assert row_codes.packed_codes is graph.approximate.nodes.codes.rerank_codes.packed_codes
    matrix = oracle.distances(queries, rows, metric)
    oracle.assert_nearest(index._frozen.exactly().nearest(queries, 7), matrix, 7)
    index.remove(range(2500, 3000))
    oracle.assert_nearest(index._frozen.exactly().nearest(queries, 7), matrix[:, :2500], 7)
