"""The graph's parts, its reachability, and its stored form."""

import copy

import numpy as np
import pytest
from algorithm_helpers import algorithm_of, built, manifold, recall_of
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order
from scipy.spatial.distance import cdist

import nearkin as nk
from nearkin.algorithms.base import BuildParams
from nearkin.algorithms.graph.pruning import symmetrize
from nearkin.algorithms.graph.span_scan import CodePanels, scanning_step
from nearkin.algorithms.quantization.approx_codes import ApproxQuantizer
from nearkin.algorithms.quantization.codes import take_codes
from nearkin.algorithms.recall.tuned_search import USE_EXACT
from nearkin.metrics import make_space
from nearkin.simd.selection import TAG_MASK, empty_keys


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_a_higher_recall_on_principal_axes(metric):
    rows = manifold(9000, 150)
    queries = manifold(300, 150, seed=1)
    index = nk.Index(rows, metric, algorithm="graph", recall=0.99)
    assert algorithm_of(index).approximate._geometry._quantizer.routing_width == 64
    assert recall_of(index, queries, rows, 10, metric) > 0.985
    assert algorithm_of(index).ef(10) != USE_EXACT


@pytest.mark.parametrize(
    ("key", "value"), [("edges", 6000), ("edges", -1), ("positions", 7), ("starts", 10**6)]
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
    _, starts, edges = algorithm_of(index).approximate._nodes.stored()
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
    quantizer = ApproxQuantizer(rows, BuildParams(make_space("euclidean", None).metric, 1, 0))
    approx_codes = quantizer.encode_all(rows).routing_codes
    keys = empty_keys(7, 8)
    spans, probes = np.array([[20, 100], [100, 333]]), np.tile([0, 1], (7, 1))
    query_codes = take_codes(approx_codes, np.arange(7))
    scanning_step(CodePanels.of(approx_codes), spans, probes, 2, query_codes, keys)(7)
    estimates = np.sqrt((keys >> 32).astype(np.int32).view(np.float32)) / quantizer.scaler.scale
    matrix = cdist(rows[:7], rows)
    np.testing.assert_allclose(
        estimates, np.take_along_axis(matrix, keys & TAG_MASK, 1), rtol=0.01, atol=0.2
    )
    np.testing.assert_allclose(estimates, np.sort(matrix[:, 20:])[:, :8], rtol=0.01, atol=0.2)


def test_edges_are_listed_both_ways_once():
    starts, nodes = symmetrize(np.array([[1, 2], [0, 1], [2, 2]], np.int32))
    assert [sorted(part) for part in np.split(nodes, starts[1:-1])] == [[1, 2], [0], [0]]
